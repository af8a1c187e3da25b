"""What joins lowbit to vLLM on every device."""
