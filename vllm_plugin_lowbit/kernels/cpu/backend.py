"""The `Backend` for a CPU."""

# ruff: noqa: F401  (it gathers the backend's functions)
import torch

from vllm_plugin_lowbit.kernels.cpu.library import describe, native
from vllm_plugin_lowbit.kernels.cpu.packing import (
    Packed,
    append,
    can_append,
    concatenate,
    pack,
    parse_layouts,
    prepare,
)
from vllm_plugin_lowbit.kernels.operators import ExpertLayer, PackedExperts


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
