"""What `kernels` needs from a CPU. Importing it implements the operators there."""

from collections.abc import Sequence

import torch

from vllm_plugin_lowbit.kernels.cpu import library
from vllm_plugin_lowbit.kernels.cpu.backward import linear_grad_input
from vllm_plugin_lowbit.kernels.cpu.layout import INTEGER_CODE, TABLE_CODE, Layout
from vllm_plugin_lowbit.kernels.cpu.memory import allocate
from vllm_plugin_lowbit.kernels.cpu.packing import append, can_append, pack

__all__ = ["allocate", "append", "can_append", "check_dense", "check_experts", "describe", "pack"]

torch.library.impl("lowbit::linear_grad_input", "CPU", linear_grad_input)


@torch.library.register_fake("lowbit::adapter_product")
def _adapter_product(x: torch.Tensor, stacked: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    return x.new_empty((x.shape[0], stacked.shape[2]), dtype=torch.float32)


def check_dense(data: torch.Tensor, layout: Layout, dtype: torch.dtype, quantize: bool) -> set[str]:
    """The tests run on a CPU, so its kernels are only named."""
    rounds_inputs = quantize and layout.code in (INTEGER_CODE, TABLE_CODE)
    return {f"CPU kernel with {'int8' if rounds_inputs else 'float'} activations"}


def check_experts(
    data: torch.Tensor,
    table: torch.Tensor,
    layouts: Sequence[int],
    dtype: torch.dtype,
    quantize: bool,
) -> set[str]:
    size = len(Layout._fields)
    each = (Layout(*layouts[start : start + size]) for start in range(0, len(layouts), size))
    return {name for layout in each for name in check_dense(data, layout, dtype, quantize)}


def describe(device: torch.device) -> str:
    return library.describe()
