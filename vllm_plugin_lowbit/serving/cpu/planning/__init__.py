"""Gives a vLLM model a step plan."""
