"""GGUF files. Only the modules that open a file need the `gguf` package."""

from vllm_plugin_lowbit.formats.gguf.blocks import read_blocks

__all__ = ["read_blocks"]
