"""Packing a `QuantizedWeight` for a device, and computing with the result."""

import vllm_plugin_lowbit.kernels.gradients  # noqa: F401
from vllm_plugin_lowbit.kernels.checking import self_check
from vllm_plugin_lowbit.kernels.dense import dequantize, embedding, linear
from vllm_plugin_lowbit.kernels.experts import moe, stack
from vllm_plugin_lowbit.kernels.nibbles import dequant_int4
from vllm_plugin_lowbit.kernels.operators import PackedExperts
from vllm_plugin_lowbit.kernels.packed import PackedWeight, pack

__all__ = [
    "PackedExperts",
    "PackedWeight",
    "dequant_int4",
    "dequantize",
    "embedding",
    "linear",
    "moe",
    "pack",
    "self_check",
    "stack",
]
