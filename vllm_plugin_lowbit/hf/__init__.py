"""Packed weights in ordinary PyTorch models. This needs no vLLM."""

from vllm_plugin_lowbit.hf.linear import PackedLinear
from vllm_plugin_lowbit.hf.torchao import load_torchao_fp8_static_model

__all__ = ["PackedLinear", "load_torchao_fp8_static_model"]
