"""vLLM's kinds of attention on our CPU kernels."""
