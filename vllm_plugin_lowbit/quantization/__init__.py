"""The `lowbit` quantization method: vLLM layers on packed weights."""
