"""What `kernels` needs from an NVIDIA GPU. Importing it implements the operators there."""

from vllm_plugin_lowbit.kernels.gpu.device import describe
from vllm_plugin_lowbit.kernels.gpu.operators import implement
from vllm_plugin_lowbit.kernels.gpu.packing import allocate, append, can_append, pack
from vllm_plugin_lowbit.kernels.gpu.self_check import check_dense, check_experts

__all__ = ["allocate", "append", "can_append", "check_dense", "check_experts", "describe", "pack"]

_implementations = implement("CUDA")
