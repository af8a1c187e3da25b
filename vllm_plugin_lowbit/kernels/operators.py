"""The operators that every backend implements: their schemas, and what they return.

A layout is a backend's own list of integers, which starts with the outputs and the inputs.
"""

from collections.abc import Sequence

import torch

_EXPERTS = ", ".join(
    f"Tensor{optional} {name}_data, Tensor{optional} {name}_table, int[] {name}_layouts"
    for name, optional in (("gate", "?"), ("up", ""), ("down", ""))
)
_SCHEMAS = {
    "dequantize": "Tensor packed, int[] layout, ScalarType dtype",
    "embedding": "Tensor ids, Tensor packed, int[] layout, ScalarType dtype",
    "linear": "Tensor x, Tensor packed, int[] layout, Tensor? bias, bool quantize_activations",
    "linear_grad_input": "Tensor grad, Tensor packed, int[] layout",
    "moe": f"Tensor x, Tensor topk_weights, Tensor topk_ids, {_EXPERTS}, int nonlinearity, "
    "bool quantize_activations, Tensor? biases=None",
    "dequant_int4": "Tensor qweight, Tensor scales, Tensor? zeros, bool signed",
}
for _name, _arguments in _SCHEMAS.items():
    torch.library.define(f"lowbit::{_name}", f"({_arguments}) -> Tensor")


@torch.library.register_fake("lowbit::dequantize")
def _dequantize(packed: torch.Tensor, layout: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return packed.new_empty(layout[:2], dtype=dtype)


@torch.library.register_fake("lowbit::embedding")
def _embedding(
    ids: torch.Tensor, packed: torch.Tensor, layout: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    return packed.new_empty((ids.numel(), layout[1]), dtype=dtype)


@torch.library.register_fake("lowbit::linear")
def _linear(
    x: torch.Tensor,
    packed: torch.Tensor,
    layout: Sequence[int],
    bias: torch.Tensor | None,
    quantize_activations: bool,
) -> torch.Tensor:
    return x.new_empty((x.shape[0], layout[0]))


@torch.library.register_fake("lowbit::linear_grad_input")
def _linear_grad_input(
    grad: torch.Tensor, packed: torch.Tensor, layout: Sequence[int]
) -> torch.Tensor:
    return grad.new_empty((grad.shape[0], layout[1]))


@torch.library.register_fake("lowbit::moe")
def _moe(x: torch.Tensor, *experts_and_routes: object) -> torch.Tensor:
    return x.new_empty(x.shape)


@torch.library.register_fake("lowbit::dequant_int4")
def _dequant_int4(
    qweight: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None, signed: bool
) -> torch.Tensor:
    return scales.new_empty((*qweight.shape[:2], 2 * qweight.shape[2]))
