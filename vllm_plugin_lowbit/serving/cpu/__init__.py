"""vLLM on a CPU, from the wheel that was built for CUDA."""
