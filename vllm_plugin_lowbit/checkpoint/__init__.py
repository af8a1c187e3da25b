"""Finds, opens and sizes a model's files, for the engine, `hf` and the command line."""
