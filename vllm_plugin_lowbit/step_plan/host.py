"""Moving tensors between PyTorch and a plan's arena, which has a row of floats for each token."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch._ops import OpOverload
from torch.utils._pytree import TreeSpec, tree_unflatten

NOTHING = torch.empty(0, dtype=torch.int32, device="cpu")


class CacheGroup(NamedTuple):
    """What changes from step to step for the layers that share a block table."""

    slots: torch.Tensor
    query_starts: torch.Tensor
    lengths: torch.Tensor
    block_table: torch.Tensor
    last_visible: torch.Tensor = NOTHING  # Only in a step with an image that sees itself.

    @classmethod
    def without_cache(cls, query_starts: torch.Tensor) -> "CacheGroup":
        return cls(NOTHING, query_starts, NOTHING, NOTHING)

    def last_tokens(self, wanted: torch.Tensor) -> "CacheGroup":
        """As it would be in a step that has only `wanted`: the last tokens of each sequence."""
        starts = torch.searchsorted(wanted, self.query_starts.to(wanted.dtype), out_int32=True)
        pairs = zip(self.query_starts[1:].tolist(), starts.diff().tolist(), strict=True)
        last = [token for end, count in pairs for token in range(end - max(count, 1), end)]
        if wanted.tolist() != last:
            raise ValueError("wanted must hold the last tokens of each sequence, and at least one")
        slots, visible = (x[wanted] if len(x) else x for x in (self.slots, self.last_visible))
        return self._replace(slots=slots, query_starts=starts, last_visible=visible)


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

    func: OpOverload
    leaves: list
    structure: TreeSpec
    result: Port

    def run(self, inputs: Sequence[int], output: int, arena: torch.Tensor, tokens: int) -> None:
        offsets = iter(inputs)
        leaves = [
            leaf.read(arena, next(offsets), tokens) if isinstance(leaf, Port) else leaf
            for leaf in self.leaves
        ]
        args, kwargs = tree_unflatten(leaves, self.structure)
        self.result.view(arena, output, tokens).copy_(self.func(*args, **kwargs))
