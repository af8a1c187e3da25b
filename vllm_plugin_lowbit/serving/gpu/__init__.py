"""vLLM's own GPU kernels, for the weights that they can take without changing a value."""
