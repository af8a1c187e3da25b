"""`lowbit serve` and `lowbit run`: forks of `vllm serve`, each on a private socket."""
