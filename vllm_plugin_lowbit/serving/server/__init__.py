"""What `vllm serve` does differently for a model that lowbit runs."""
