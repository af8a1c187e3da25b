"""Packing a `QuantizedWeight` for a device, and computing with the result."""

from vllm_plugin_lowbit.kernels.dense import dequantize, embedding, linear
from vllm_plugin_lowbit.kernels.packed import PackedWeight, pack

__all__ = ["PackedWeight", "dequantize", "embedding", "linear", "pack"]
