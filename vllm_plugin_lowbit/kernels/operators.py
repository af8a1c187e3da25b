"""The operators that every backend implements: their schemas, and what they return.

A layout is a backend's own named tuple of integers, which starts with the rows and the inputs.
Operators get it as a plain tuple: vLLM cannot cache a traced graph that names a class of ours.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch

from vllm_plugin_lowbit.kernels.nonlinearities import Nonlinearity

_STACKS = ", ".join(
    f"Tensor{optional} {name}_data, Tensor{optional} {name}_table, int[] {name}_layouts"
    for name, optional in (("gate", "?"), ("up", ""), ("down", ""))
)
_SCHEMAS = {
    "dequantize": "Tensor packed, int[] layout, ScalarType dtype",
    "embedding": "Tensor ids, Tensor packed, int[] layout, ScalarType dtype",
    "linear": "Tensor x, Tensor packed, int[] layout, Tensor? bias, bool quantize_activations",
    "linear_grad_input": "Tensor grad, Tensor packed, int[] layout",
    "moe": f"Tensor x, Tensor topk_weights, Tensor topk_ids, {_STACKS}, str nonlinearity, "
    "bool quantize_activations, Tensor? biases=None",
    "dequant_int4": "Tensor qweight, Tensor scales, Tensor? zeros, bool signed",
}
for _name, _arguments in _SCHEMAS.items():
    torch.library.define(f"lowbit::{_name}", f"({_arguments}) -> Tensor")


class PackedExperts(NamedTuple):
    """One projection of every expert. Its layout is private."""

    data: torch.Tensor
    table: torch.Tensor  # For each expert, an offset into data and a layout's index; or -1 and -1.
    layouts: tuple[int, ...]  # Each distinct one in turn, for the backend's `parse_layouts`.


class ExpertLayer(NamedTuple):
    """The arguments of `moe` that follow the routes. A schema has to spell each stack out."""

    gate: PackedExperts | None
    up: PackedExperts
    down: PackedExperts
    nonlinearity: Nonlinearity
    quantize_activations: bool
    biases: torch.Tensor | None = None

    def arguments(self) -> tuple[object, ...]:
        stacks = (*(self.gate or (None, None, ())), *self.up, *self.down)
        return *stacks, self.nonlinearity, self.quantize_activations, self.biases

    @classmethod
    def of(cls, arguments: Sequence[Any]) -> Self:
        gate, up, down = (PackedExperts(*arguments[at : at + 3]) for at in (0, 3, 6))
        return cls(None if gate.data is None else gate, up, down, *arguments[9:])


def shape_of(layout: Sequence[int]) -> tuple[int, int]:
    rows, inputs, *_ = layout
    return rows, inputs


@torch.library.register_fake("lowbit::dequantize")
def _dequantize(packed: torch.Tensor, layout: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return packed.new_empty(shape_of(layout), dtype=dtype)


@torch.library.register_fake("lowbit::embedding")
def _embedding(
    ids: torch.Tensor, packed: torch.Tensor, layout: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    return packed.new_empty((ids.numel(), shape_of(layout)[1]), dtype=dtype)


@torch.library.register_fake("lowbit::linear")
def _linear(x: torch.Tensor, data: torch.Tensor, layout: Sequence[int], *_: object) -> torch.Tensor:
    return x.new_empty((x.shape[0], shape_of(layout)[0]))


@torch.library.register_fake("lowbit::linear_grad_input")
def _grad_input(grad: torch.Tensor, packed: torch.Tensor, layout: Sequence[int]) -> torch.Tensor:
    return grad.new_empty((grad.shape[0], shape_of(layout)[1]))


@torch.library.register_fake("lowbit::moe")
def _moe(x: torch.Tensor, *routes_and_layer: object) -> torch.Tensor:
    return x.new_empty(x.shape)


@torch.library.register_fake("lowbit::dequant_int4")
def _dequant_int4(qweight: torch.Tensor, scales: torch.Tensor, *_: object) -> torch.Tensor:
    return scales.new_empty((*qweight.shape[:2], 2 * qweight.shape[2]))
