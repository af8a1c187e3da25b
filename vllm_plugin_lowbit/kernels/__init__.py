"""Packing a `QuantizedWeight` for a device, and computing with the result."""

# ruff: noqa: F401  (it gathers the public names)
import vllm_plugin_lowbit.kernels.gradients
from vllm_plugin_lowbit.kernels.dense import dequant_int4, dequantize, embedding, linear
from vllm_plugin_lowbit.kernels.experts import moe, stack
from vllm_plugin_lowbit.kernels.operators import PackedExperts
from vllm_plugin_lowbit.kernels.packed import PackedWeight, pack, self_check
