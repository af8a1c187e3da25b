"""The one representation that every format is read into and every device packs from."""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch

from vllm_plugin_lowbit.stored_codes import StoredCodes, taken

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
FLOAT_CODES = {
    torch.float8_e4m3fn: "fp8-e4m3",
    torch.float8_e5m2: "fp8-e5m2",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
}
SIGN = 8  # The bit of a 4-bit code that a codebook may leave out.


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@dataclass(frozen=True, eq=False)
class Grid:
    """One value for each block of `rows` by `columns` elements of a matrix.

    Element [n, k] lies in block [(n + row_start) // rows, (k + column_start) // columns]. The
    starts are 0 until a slice begins inside a block.
    """

    values: torch.Tensor
    rows: int
    columns: int
    row_start: int = 0
    column_start: int = 0

    def shape_for(self, rows: int, columns: int) -> tuple[int, int]:
        return (
            ceil_div(rows + self.row_start, self.rows),
            ceil_div(columns + self.column_start, self.columns),
        )

    def at(self, rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
        """The value for each pair of a listed row and a listed column."""
        chosen = taken(self.values, 1, (columns + self.column_start) // self.columns)
        chosen = taken(chosen, 0, (rows + self.row_start) // self.rows)
        return chosen.clone(memory_format=torch.contiguous_format)

    def slice_rows(self, start: int, stop: int) -> Self:
        first, inside = divmod(start + self.row_start, self.rows)
        last = ceil_div(stop + self.row_start, self.rows)
        return replace(self, values=self.values[first:last], row_start=inside)

    def slice_columns(self, start: int, stop: int) -> Self:
        first, inside = divmod(start + self.column_start, self.columns)
        last = ceil_div(stop + self.column_start, self.columns)
        return replace(self, values=self.values[:, first:last], column_start=inside)

    def take_rows(self, rows: torch.Tensor) -> Self:
        values = self.values.index_select(0, (rows + self.row_start) // self.rows)
        return replace(self, values=values, rows=1, row_start=0)

    def transposed(self) -> Self:
        return type(self)(self.values.T, self.columns, self.rows, self.column_start, self.row_start)


@dataclass(frozen=True, eq=False)
class Codebook:
    """The runs of 4 or 8 codes that a weight can have. With `has_signs`, each lacks `SIGN`."""

    entries: torch.Tensor  # uint8 [count, width]
    has_signs: bool = False

    def __post_init__(self) -> None:
        is_matrix = self.entries.dtype == torch.uint8 and self.entries.shape[1:] in ((4,), (8,))
        if not is_matrix or not 0 < len(self.entries) <= 1 << (14 if self.width == 8 else 11):
            raise ValueError("a codebook has up to 2**11 rows of 4 uint8 codes, or 2**14 of 8")

    @property
    def width(self) -> int:
        return self.entries.shape[1]

    @property
    def index_bits(self) -> int:
        return max(1, (len(self.entries) - 1).bit_length())

    @cached_property
    def number(self) -> int:
        """Layouts name it by this, which is the same in every process."""
        content = bytes([self.width, self.has_signs, *self.entries.flatten().tolist()])
        return zlib.crc32(content) >> 2 | 1


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A matrix of `(value(code) - zero) * scale + minimum`, with a row for each output.

    Attributes:
        codes: One code an element, with any strides: uint8 below `2**bits`, or a float type.
        bits: The width of a uint8 code, 2 to 8.
        table: The 16 values of 4-bit codes, where a code is not its own value.
        scales: The levels whose product is the scale, finest first, each in its stored dtype.
        zero: The zero point of integer codes: one for all, or a uint8 grid.
        permutation: For act-order, the input that each column of `codes` multiplies. The columns
            are stored sorted by group, so a slice of them reads a scattered part of the inputs.
        permuted_inputs: How many inputs `permutation` chooses from.
        input_scale: The checkpoint's static scale for this layer's activations.
        minimums: The levels whose product is added to scaled integer codes, as in `scales`.
        codebook: If there is one, each run of `codes` is one of its entries, but for any signs.
        indices: Which entry each run is, as int16. Kernels keep these in place of the codes.
    """

    codes: torch.Tensor
    bits: int | None = None
    table: tuple[float, ...] | None = None
    scales: tuple[Grid, ...] = ()
    zero: Grid | int = 0
    permutation: torch.Tensor | None = None
    permuted_inputs: int | None = None
    input_scale: float | None = None
    minimums: tuple[Grid, ...] = ()
    codebook: Codebook | None = None
    indices: Grid | None = None

    def __post_init__(self) -> None:
        if self.codes.dim() != 2 or self.codes.numel() == 0:
            raise ValueError(f"codes must be a matrix with elements, not {list(self.codes.shape)}")
        if self.codes.dtype == torch.uint8:
            if self.bits not in range(2, 9):
                raise ValueError(f"uint8 codes need bits from 2 to 8, not {self.bits}")
        elif self.codes.dtype not in FLOAT_CODES or self.bits is not None:
            raise ValueError(f"codes are uint8 with bits or floats without, not {self.codes.dtype}")
        if self.table is not None and (self.bits, len(self.table)) != (4, 16):
            raise ValueError("a table has 16 entries and needs 4-bit codes")
        if (self.zero != 0 or self.minimums) and (self.bits is None or self.table is not None):
            raise ValueError("only plain integer codes have a zero point or minimums")
        if isinstance(self.zero, Grid) and self.zero.values.dtype != torch.uint8:
            raise ValueError(f"zero points must be uint8, not {self.zero.values.dtype}")
        runs = self.indices and (self.indices.rows, self.indices.columns, self.table is not None)
        if runs != (self.codebook and (1, self.codebook.width, True)):
            raise ValueError("a codebook needs a table, and an index for each run of its width")
        for grid in self.all_grids:
            if grid.values.shape != (needed := grid.shape_for(*self.codes.shape)):
                raise ValueError(
                    f"{list(self.codes.shape)} codes in {grid.rows}x{grid.columns} blocks need a "
                    f"grid of {list(needed)}, not {list(grid.values.shape)}"
                )
        self._check_permutation()

    def _check_permutation(self) -> None:
        if self.permutation is None:
            return
        inputs = self.permutation.unique()
        distinct = self.permutation.shape == inputs.shape == self.codes.shape[1:]
        if not distinct or inputs[0] < 0 or inputs[-1] >= self.in_features:
            raise ValueError("permutation must name a different input for each column")

    @property
    def out_features(self) -> int:
        return self.codes.shape[0]

    @property
    def in_features(self) -> int:
        return self.permuted_inputs or self.codes.shape[1]

    @property
    def grids(self) -> tuple[Grid, ...]:
        zeros = (self.zero,) if isinstance(self.zero, Grid) else ()
        return (*self.scales, *zeros, *self.minimums)

    @property
    def all_grids(self) -> tuple[Grid, ...]:
        return (*self.grids, self.indices) if self.indices else self.grids

    @property
    def scheme(self) -> str:
        """A short name for people, such as `int4 g128 asymmetric`."""
        if self.bits is None:
            words = [FLOAT_CODES[self.codes.dtype]]
        elif book := self.codebook:
            words = [f"vectors of {book.index_bits / book.width + book.has_signs:.2g} bits"]
        else:
            words = [f"{'table' if self.table else 'int'}{self.bits}"]
        for grid in self.scales[:1]:
            if grid.values.shape[1] == 1 and grid.columns >= self.codes.shape[1]:
                words.append("per channel" if grid.rows == 1 else "per block")
            else:
                words.append(f"g{grid.columns}" if grid.rows == 1 else "per block")
        if isinstance(self.zero, Grid) or self.minimums:
            words.append("asymmetric")
        if self.permutation is not None:
            words.append("act-order")
        return " ".join(words)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The [out_features, in_features] values that the quantizer meant."""
        exact = torch.promote_types(dtype, torch.float32)
        rows, columns = (torch.arange(size, device=self.codes.device) for size in self.codes.shape)
        if self.table is None:
            values = self.codes.to(exact, copy=True, memory_format=torch.contiguous_format)
        else:
            values = torch.tensor(self.table, dtype=exact, device=rows.device)[self.codes.int()]
        values -= self.zero.at(rows, columns) if isinstance(self.zero, Grid) else self.zero
        for grid in self.scales:
            values *= grid.at(rows, columns).to(exact)
        if self.minimums:
            values += math.prod(grid.at(rows, columns).to(exact) for grid in self.minimums)
        if self.permutation is not None:
            spread = values.new_zeros(self.out_features, self.in_features)
            values = spread.index_copy_(1, self.permutation.long(), values)
        return values.to(dtype)

    def to(self, device: torch.device | str) -> Self:
        tensors = (self.codes, self.permutation, *(grid.values for grid in self.all_grids))
        if all(each is None or each.device == torch.device(device) for each in tensors):
            return self  # A new one would be checked again.
        return self._with(
            self.codes.to(device),
            lambda grid: replace(grid, values=grid.values.to(device)),
            permutation=None if self.permutation is None else self.permutation.to(device),
        )

    def slice_rows(self, start: int, stop: int) -> Self:
        _check_range(start, stop, self.out_features)
        if stop - start == self.out_features:
            return self
        return self._with(self.codes[start:stop], lambda grid: grid.slice_rows(start, stop))

    def take_rows(self, rows: torch.Tensor) -> Self:
        return self._with(self.codes.index_select(0, rows), lambda grid: grid.take_rows(rows))

    def slice_columns(self, start: int, stop: int) -> Self:
        """Cuts the columns as they are stored: with act-order, the result keeps all its inputs."""
        _check_range(start, stop, self.codes.shape[1])
        if stop - start == self.codes.shape[1]:
            return self
        return self._with(
            self.codes[:, start:stop],
            lambda grid: grid.slice_columns(start, stop),
            permutation=None if self.permutation is None else self.permutation[start:stop],
            permuted_inputs=None if self.permutation is None else self.in_features,
        )

    def transposed(self) -> Self:
        if self.permutation is not None or self.codebook is not None:
            raise ValueError("a weight with a permutation or a codebook cannot be transposed")
        return self._with(self.codes.T, Grid.transposed)

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        """Stacks the rows of weights that share a scheme. Each row keeps its own scales."""
        first = parts[0]
        if any(part._signature() != first._signature() for part in parts):
            raise ValueError(f"cannot concatenate {[part.scheme for part in parts]}: they differ")
        by_row = [
            [
                grid.take_rows(torch.arange(part.out_features, device=part.codes.device))
                for grid in part.all_grids
            ]
            for part in parts
        ]
        joined = {
            grid: replace(level[0], values=torch.cat([one.values for one in level]))
            for grid, level in zip(first.all_grids, zip(*by_row, strict=True), strict=True)
        }
        return first._with(torch.cat([part.codes for part in parts]), joined.__getitem__)

    def _signature(self) -> tuple:
        return (
            (self.codes.dtype, self.codes.shape[1], self.in_features, self.bits, self.table),
            [(grid.values.dtype, grid.columns, grid.column_start) for grid in self.grids],
            (len(self.scales), None if isinstance(self.zero, Grid) else self.zero),
            None if self.permutation is None else self.permutation.tolist(),
            (self.input_scale, self.codebook and self.codebook.number),
        )

    def _with(self, codes: torch.Tensor, change: Callable[[Grid], Grid], **fields: Any) -> Self:
        zero = change(self.zero) if isinstance(self.zero, Grid) else self.zero
        scales, minimums = (tuple(map(change, grids)) for grids in (self.scales, self.minimums))
        fields["indices"] = self.indices and change(self.indices)
        return replace(self, codes=codes, scales=scales, zero=zero, minimums=minimums, **fields)


def unpacked(weight: QuantizedWeight) -> QuantizedWeight:
    codes: object = weight.codes
    return replace(weight, codes=codes.unpack()) if isinstance(codes, StoredCodes) else weight


def _check_range(start: int, stop: int, size: int) -> None:
    if not 0 <= start < stop <= size:
        raise ValueError(f"{start}:{stop} is empty or outside 0:{size}")
