"""The methods that run vLLM's layers on packed matrices."""
