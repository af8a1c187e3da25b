"""Changes to vLLM for which it has no hook, one to a file.

Each says what it changes, why no hook serves, and what in vLLM would let it go. Each acts only
where lowbit runs the model. `registration`, `process_patches`, `model_patches` and the CPU worker
install them.
"""
