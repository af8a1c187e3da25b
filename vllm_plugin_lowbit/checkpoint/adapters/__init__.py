"""Reading and checking a LoRA adapter, for the engine and for an export alike."""
