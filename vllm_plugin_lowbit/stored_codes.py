"""Codes that stay as a file has them, so that packing reads each of its bytes only once."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor


class Places(NamedTuple):
    """Where in `data` the bits of each code are. A code is one or more fields, low bits first.

    Field f of element [n, k] starts at bit `rows[n] + columns[f, k]`.
    """

    data: Tensor  # uint8, flat.
    rows: Tensor
    columns: Tensor
    widths: tuple[int, ...]  # An integer's fields each lie within a byte.
    flip: int = 0  # The bits of a code that are stored inverted.


@dataclass(frozen=True, eq=False)
class StoredCodes(ABC):
    """Stands in for a weight's uint8 codes while it is cut: the listed rows and columns of them."""

    rows: Tensor
    columns: Tensor

    dtype: ClassVar = torch.uint8
    device: ClassVar = torch.device("cpu")

    @abstractmethod
    def unpack(self) -> Tensor: ...

    @abstractmethod
    def places(self) -> Places: ...

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.rows.shape[0], self.columns.shape[0]))

    def dim(self) -> int:
        return 2

    def numel(self) -> int:
        return self.shape.numel()

    def __getitem__(self, index: slice | tuple[slice, slice | Tensor]) -> Self:
        rows, columns = index if isinstance(index, tuple) else (index, slice(None))
        return replace(self, rows=self.rows[rows], columns=self.columns[columns])

    def index_select(self, dim: int, index: Tensor) -> Self:
        assert dim == 0
        return replace(self, rows=self.rows[index])


def places_of(codes: Tensor | StoredCodes) -> Places:
    if isinstance(codes, StoredCodes):
        return codes.places()
    width = 8 * codes.element_size()
    rows, columns = (
        torch.arange(size) * (step * width)
        for size, step in zip(codes.shape, codes.stride(), strict=True)
    )
    rows += int(codes.storage_offset()) * width
    return Places(bytes_under(codes), rows, columns[None], (width,))


def bytes_under(tensor: Tensor) -> Tensor:
    """All the memory that it is a view of."""
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def taken(tensor: Tensor, dim: int, index: Tensor) -> Tensor:
    """A view, if the indices follow each other."""
    first = int(index[0])
    is_run = torch.equal(index, torch.arange(first, first + len(index), device=index.device))
    return tensor.narrow(dim, first, len(index)) if is_run else tensor.index_select(dim, index)
