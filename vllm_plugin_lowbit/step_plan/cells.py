"""Follows every element of a recorded pass back to the instruction that computed it.

A tensor's cells are an int64 tensor of its shape. A cell names an address and a token, or holds a
constant. Views share cells as they share memory, and an operation that only moves elements is
applied to the cells instead, so neither leaves anything to run.
"""

from collections.abc import Iterable
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import torch


class UnplannableError(Exception):
    """Says what keeps a model from having a plan."""


def is_constant(row: np.ndarray) -> np.ndarray:
    return row < 0


def constant_values(row: np.ndarray) -> np.ndarray:
    return (~row).astype(np.uint32).view(np.float32)


def _memory_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def share_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    return _memory_of(a) == _memory_of(b)


class Cells:
    def __init__(self, tokens: int, constants: Iterable[torch.Tensor]) -> None:
        self.tokens = tokens
        self._constants = {_memory_of(tensor) for tensor in constants}
        # Cells go when their tensor does, so that one layer's memory serves the next.
        self._made = WeakSet[torch.UntypedStorage]()
        self._cells = WeakKeyDictionary[torch.UntypedStorage, torch.Tensor]()
        self._each_token = np.arange(tokens)[:, None]

    def note_made(self, tensor: torch.Tensor) -> None:
        if _memory_of(tensor) not in self._constants:
            self._made.add(tensor.untyped_storage())

    def was_made(self, tensor: torch.Tensor) -> bool:
        return tensor.untyped_storage() in self._made

    def is_traced(self, tensor: torch.Tensor) -> bool:
        return tensor.numel() > 0 and tensor.untyped_storage() in self._cells

    def check_known(self, tensor: torch.Tensor) -> None:
        """Any other tensor might hold something else at the next step."""
        if tensor.numel() and not (self.was_made(tensor) or _memory_of(tensor) in self._constants):
            raise UnplannableError("it reads a tensor that is neither an input nor the model's own")

    def of(self, operand: torch.Tensor | float) -> torch.Tensor:
        operand = torch.as_tensor(
            operand, dtype=None if torch.is_tensor(operand) else torch.float32
        )
        if not self.is_traced(operand):
            return ~(operand.float().view(torch.int32).long() & 0xFFFFFFFF)
        whole = self._cells[operand.untyped_storage()]
        return whole.as_strided(operand.shape, operand.stride(), operand.storage_offset())

    def trace(self, tensor: torch.Tensor) -> None:
        """Gives cells to all of a tensor's memory, as constants."""
        if tensor.untyped_storage() not in self._cells:
            size = tensor.untyped_storage().nbytes() // tensor.element_size()
            self._cells[tensor.untyped_storage()] = self.of(tensor.as_strided((size,), (1,), 0))
            self.note_made(tensor)

    def assign(self, tensor: torch.Tensor, cells: torch.Tensor) -> None:
        memory = tensor.untyped_storage()
        is_all = tensor.is_contiguous() and 0 < tensor.nbytes == memory.nbytes()
        if is_all and memory not in self._cells:
            self._cells[memory] = cells.expand(tensor.shape).flatten().clone()
            self.note_made(tensor)
        elif tensor.numel():
            self.trace(tensor)
            self.of(tensor).copy_(cells.clone())

    def token_dimension(self, shape: torch.Size) -> int:
        if self.tokens not in shape:
            raise UnplannableError(f"a tensor of shape {list(shape)} has no dimension of tokens")
        return shape.index(self.tokens)

    def fresh(self, address: int, shape: torch.Size, dimension: int = 0) -> torch.Tensor:
        """Cells for values that follow each other from `address` on, with tokens on `dimension`."""
        rest = [*shape[:dimension], *shape[dimension + 1 :]]
        addresses = np.arange(address, address + shape.numel() // self.tokens)
        cells = torch.from_numpy(addresses * self.tokens + self._each_token)
        return cells.view(self.tokens, *rest).movedim(0, dimension)

    def order_by_token(self, *operands: torch.Tensor) -> torch.Tensor:
        """[tokens, n]: where each token's elements are, in operands of one shape."""
        cells = torch.stack(operands).flatten(1).amax(0)
        if cells.min() < 0 or len(cells) % self.tokens:
            raise UnplannableError("some of a result belongs to no token")
        return (cells % self.tokens).argsort(stable=True).view(self.tokens, -1)

    def fresh_in_order(self, address: int, order: torch.Tensor) -> torch.Tensor:
        cells = torch.empty(order.numel(), dtype=torch.int64)
        cells[order] = self.fresh(address, order.shape)
        return cells

    def row(self, cells: torch.Tensor) -> np.ndarray:
        """The addresses and constants that every token reads, from cells with tokens first."""
        if len(cells) != self.tokens:
            raise UnplannableError("an operand does not have a row for each token")
        if (row := self.common_row(cells)) is None:
            raise UnplannableError("its tokens are not all treated alike")
        return row

    def common_row(self, cells: torch.Tensor) -> np.ndarray | None:
        """As `row`, or None."""
        rows = cells.numpy()
        first = rows[:1]
        varies = ~is_constant(first)
        row = np.where(varies, first // self.tokens, first)
        is_token_0 = not (varies & (row * self.tokens != first)).any()
        return row.ravel() if is_token_0 and (rows[1:] - rows[:-1] == varies).all() else None
