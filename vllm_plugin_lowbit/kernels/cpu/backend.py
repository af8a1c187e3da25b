"""The `Backend` for a CPU."""

# ruff: noqa: F401  (it gathers the backend's functions)
from collections.abc import Sequence

import torch

from vllm_plugin_lowbit.kernels.cpu.library import describe, native
from vllm_plugin_lowbit.kernels.cpu.memory import allocate
from vllm_plugin_lowbit.kernels.cpu.packing import Packed, append, can_append, pack, parse_layouts
from vllm_plugin_lowbit.kernels.operators import ExpertLayer, PackedExperts, shape_of
from vllm_plugin_lowbit.weight import FLOAT_DTYPES

# 16 MB of floats stay in the last cache, and malloc reuses their memory.
ELEMENTS_AT_ONCE = 1 << 22


@torch.library.register_fake("lowbit::adapter_product")
def _adapter_product(x: torch.Tensor, stacked: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    return x.new_empty((x.shape[0], stacked.shape[2]), dtype=torch.float32)


@torch.library.register_fake("lowbit::shared_moe")
def _shared_moe(x: torch.Tensor, *routes_and_layer: object) -> torch.Tensor:
    return x.new_empty(x.shape)


def check_dense(weight: Packed, dtype: torch.dtype, quantize: bool) -> set[str]:
    """The tests run on a CPU, so its kernels are only named."""
    _, layout = weight
    rounds_inputs = quantize and layout.code in (native.CODES["uint8"], native.CODES["uint8 table"])
    return {f"CPU kernel with {'int8' if rounds_inputs else 'float'} activations"}


def check_experts(stack: PackedExperts, dtype: torch.dtype, quantize: bool) -> set[str]:
    weights = [(stack.data, layout) for layout in parse_layouts(stack.layouts)]
    return {name for weight in weights for name in check_dense(weight, dtype, quantize)}


def check_lookup(weight: Packed, dtype: torch.dtype) -> None:
    pass


def check_mixture(layer: ExpertLayer, chosen: int, dtype: torch.dtype) -> None:
    pass


@torch.library.impl("lowbit::linear_grad_input", "CPU")
def linear_grad_input(
    grad: torch.Tensor, packed: torch.Tensor, layout: Sequence[int]
) -> torch.Tensor:
    """In fp32 whatever the dtype, since torch's 16-bit products are many times slower here."""
    native.packed_bytes(layout)  # Checks it.
    rows, inputs = shape_of(layout)
    if grad is None or grad.shape[1:] != (rows,) or grad.dtype not in FLOAT_DTYPES:
        raise RuntimeError(f"grad must be a matrix of {rows} columns, in 16- or 32-bit floats")
    wide, total = grad.float(), grad.new_empty(len(grad), inputs, dtype=torch.float32)
    count = max(ELEMENTS_AT_ONCE // inputs // native.PANEL_ROWS, 1) * native.PANEL_ROWS
    for start in range(0, rows, count):
        ids = torch.arange(start, min(start + count, rows), device=grad.device)
        weight = torch.ops.lowbit.embedding.default(ids, packed, layout, torch.float32)
        if start == 0:
            torch.mm(wide[:, :count], weight, out=total)
        else:
            total.addmm_(wide[:, start : start + count], weight)
    return total.to(grad.dtype)
