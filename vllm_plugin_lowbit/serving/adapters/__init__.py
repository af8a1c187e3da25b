"""Reading, checking and keeping LoRA adapters."""
