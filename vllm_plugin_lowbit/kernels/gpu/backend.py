"""The `Backend` for an NVIDIA GPU."""

# ruff: noqa: F401  (it gathers the backend's functions)
from vllm_plugin_lowbit.kernels.gpu.device import describe
from vllm_plugin_lowbit.kernels.gpu.layout import parse_layouts
from vllm_plugin_lowbit.kernels.gpu.operators import implement
from vllm_plugin_lowbit.kernels.gpu.packing import append, can_append, concatenate, pack
from vllm_plugin_lowbit.kernels.gpu.self_check import (
    check_dense,
    check_experts,
    check_lookup,
    check_mixture,
)

_implementations = implement("CUDA")
