"""Moving tensors between PyTorch and a plan's arena, which has a row of floats for each token."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_unflatten


@dataclass(frozen=True)
class Port:
    """A tensor's form, for any number of tokens."""

    shape: tuple[int, ...]  # Without the dimension of tokens.
    token_dimension: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor, token_dimension: int) -> "Port":
        return cls(tuple(tensor.select(token_dimension, 0).shape), token_dimension, tensor.dtype)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def view(self, arena: torch.Tensor, offset: int, tokens: int) -> torch.Tensor:
        rows = arena.as_strided((tokens, self.count), arena.stride(), offset)
        rows = rows if len(self.shape) == 1 else rows.view(tokens, *self.shape)
        return rows.movedim(0, self.token_dimension) if self.token_dimension else rows

    def read(self, arena: torch.Tensor, offset: int, tokens: int) -> torch.Tensor:
        view = self.view(arena, offset, tokens)
        return view.to(self.dtype, copy=True, memory_format=torch.contiguous_format)


class HostCall(NamedTuple):
    """A call that PyTorch makes. A Port stands for each argument that comes from the arena."""

    func: Any
    leaves: list
    structure: Any
    result: Port

    def run(self, arena: torch.Tensor, inputs: Sequence[int], output: int, tokens: int) -> None:
        offsets = iter(inputs)
        leaves = [
            leaf.read(arena, next(offsets), tokens) if isinstance(leaf, Port) else leaf
            for leaf in self.leaves
        ]
        args, kwargs = tree_unflatten(leaves, self.structure)
        self.result.view(arena, output, tokens).copy_(self.func(*args, **kwargs))
