"""GGUF's blocks. `checkpoint.gguf` opens the files."""

from vllm_plugin_lowbit.formats.gguf.blocks import read_blocks

__all__ = ["read_blocks"]
