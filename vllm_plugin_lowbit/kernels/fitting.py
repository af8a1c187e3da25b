"""Fits any `QuantizedWeight` to the one shape that the kernels of every device read.

They want groups of 16 to 128 columns with one scale a row. Larger groups repeat their scales, and
those that are cut or of an awkward size are padded with columns that multiply zero.
"""

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_plugin_lowbit.weight import Grid, QuantizedWeight, ceil_div

PADDING = -1
SIZES = (128, 64, 32, 16)  # Of a group.


class Columns(NamedTuple):
    """What each packed column holds."""

    group_size: int
    codes: Tensor  # A column of the weight's codes, or PADDING.
    inputs: Tensor | None  # The input that it multiplies, unless that is its own index.

    @property
    def of_groups(self) -> Tensor:
        """A column of codes in each group. One that is all padding borrows column 0's scales."""
        return self.codes[:: self.group_size].clamp(min=0)


def place_columns(weight: QuantizedWeight, multiple: int, sizes: Sequence[int] = SIZES) -> Columns:
    blocks = frozenset((grid.column_start, grid.columns) for grid in weight.grids)
    size, placed = _placed(weight.codes.shape[1], blocks, multiple, tuple(sizes))
    placed = placed.clone()
    return Columns(size, placed, _input_columns(weight, placed))


@functools.lru_cache(64)  # A mixture has thousands of like matrices.
def _placed(
    count: int, blocks: frozenset[tuple[int, int]], multiple: int, sizes: Sequence[int]
) -> tuple[int, Tensor]:
    columns = torch.arange(count)
    starts_run = columns == 0
    for start, width in blocks:
        starts_run |= (columns + start) % width == 0
    starts = columns[starts_run]
    lengths = torch.diff(starts, append=torch.tensor([count]))
    size = min(sizes, key=lambda size: _cost(size, lengths))
    padded = -(-lengths // size) * size
    shifts = (padded.cumsum(0) - padded - starts).repeat_interleave(lengths)
    width = ceil_div(count + int(shifts[-1]), multiple) * multiple
    placed = torch.full((width,), PADDING, dtype=torch.int32)
    placed[columns + shifts] = columns.int()
    return size, placed


def _cost(group_size: int, run_lengths: Tensor) -> int:
    """Weighs the padding of a long group against the bytes and the time of more scales."""
    group_cost_in_columns = 8
    padding = int((-run_lengths[:-1] % group_size).sum())
    return padding + group_cost_in_columns * int((-(-run_lengths // group_size)).sum())


def _input_columns(weight: QuantizedWeight, code_columns: Tensor) -> Tensor | None:
    if weight.permutation is not None:
        inputs = weight.permutation.int()[code_columns]
        return inputs.masked_fill_(code_columns == PADDING, PADDING)
    last = weight.in_features - 1
    return None if code_columns[last] == last else code_columns


def zero_points(weight: QuantizedWeight, rows: Tensor, columns: Columns) -> Tensor | None:
    """[rows, groups], unless one zero point serves the whole weight."""
    return weight.zero.at(rows, columns.of_groups) if isinstance(weight.zero, Grid) else None


def placed_indices(weight: QuantizedWeight, columns: Columns) -> Tensor | None:
    """[rows, runs] of a codebook. None if a cut has split its runs: the plain codes then serve."""
    if (indices := weight.indices) is None or indices.column_start:
        return None
    runs = columns.codes.view(-1, indices.columns)
    is_whole = runs == runs[:, :1] // indices.columns * indices.columns + torch.arange(
        indices.columns
    )
    if not (is_whole | (runs == PADDING)).all():
        return None
    return indices.values.index_select(1, runs[:, 0].clamp(min=0) // indices.columns)


def are_odd_nibbles(weight: QuantizedWeight, scales: Tensor | None) -> bool:
    """Whether half a byte holds each inner scale. That matters only beside a codebook."""
    if weight.codebook is None or scales is None or scales.dtype != torch.int8:
        return False
    return bool((scales & ~30 == 1).all())


class Factors(NamedTuple):
    """[rows, groups] grids, or None, by which a value is `(code - zero) * scales + minimums`."""

    scales: Tensor | None
    minimums: Tensor | None = None
    # With two levels, the above are int8, and these fp16 multiply them: for the scales, then for
    # any minimums. Scales in uint8 hold the minimums in their high nibbles.
    outer: tuple[Tensor, ...] = ()
    row_scales: Tensor | None = None


def two_levels(
    weight: QuantizedWeight, rows: Tensor, columns: Columns, outer_columns: int
) -> Factors | None:
    """Keeps K-quants' small scales small, unless a cut has moved their blocks off the kernel's."""

    def fits(levels: Sequence[Grid]) -> bool:
        dtypes = [grid.values.dtype for grid in levels]
        return dtypes == [torch.int8, torch.float16] and (
            levels[1].columns % outer_columns == levels[1].column_start % outer_columns == 0
        )

    pairs = [weight.scales, weight.minimums] if weight.minimums else [weight.scales]
    if not all(map(fits, pairs)) or columns.inputs is not None or isinstance(weight.zero, Grid):
        return None
    inner = [levels[0].at(rows, columns.of_groups) for levels in pairs]
    outer = tuple(levels[1].at(rows, columns.codes[::outer_columns]) for levels in pairs)
    if weight.bits == 2 and weight.minimums and not ((inner[0] | inner[1]) >> 4).any():
        return Factors((inner[0] | inner[1] << 4).view(torch.uint8), None, outer)
    return Factors(inner[0], inner[1] if weight.minimums else None, outer)


def one_level(
    weight: QuantizedWeight, rows: Tensor, columns: Columns, dtypes: Collection, by_row: bool = True
) -> Factors:
    """A lone level keeps its dtype if that is one of `dtypes`, and several are multiplied in fp32.

    With `by_row`, levels that do not change along a row are set apart as row scales.
    """
    may_be_apart = by_row and not weight.minimums
    constant = [grid for grid in weight.scales if may_be_apart and grid.values.shape[1] == 1]
    varying = [grid for grid in weight.scales if grid not in constant]
    row_scales = _product_of(constant, rows, rows.new_zeros(1), ())
    return Factors(
        _product_of(varying, rows, columns.of_groups, dtypes),
        _product_of(weight.minimums, rows, columns.of_groups, dtypes),
        row_scales=None if row_scales is None else row_scales[:, 0],
    )


def _product_of(
    levels: Sequence[Grid], rows: Tensor, columns: Tensor, dtypes: Collection
) -> Tensor | None:
    values = [grid.at(rows, columns) for grid in levels]
    if len(values) == 1 and values[0].dtype in dtypes:
        return _without_e4m3_nan(values[0])
    return torch.stack([level.float() for level in values]).prod(0) if values else None


class Values(NamedTuple):
    """How the kernels turn a code into `unit` times an integer or a float."""

    codes: Tensor
    bits: int = 8  # Of the integers, after any table.
    zero: int = 0
    table: Tensor | None = None  # Of bytes where they are exact, and otherwise of floats.
    unit: float = 1.0


def describe_values(weight: QuantizedWeight) -> Values:
    if weight.bits is None:
        return Values(_without_e4m3_nan(weight.codes))
    if weight.table is None:
        return Values(
            weight.codes, weight.bits, 0 if isinstance(weight.zero, Grid) else weight.zero
        )
    denominator = max(float(value).as_integer_ratio()[1] for value in weight.table)
    entries = [int(value * denominator) for value in weight.table]
    zero = -min(0, *entries)
    if (span := max(0, *entries) + zero) > 255:
        return Values(weight.codes, table=torch.tensor(weight.table, dtype=torch.float32))
    table = torch.tensor([entry + zero for entry in entries], dtype=torch.uint8)
    return Values(weight.codes, max(2, span.bit_length()), zero, table, 1 / denominator)


def _without_e4m3_nan(values: Tensor) -> Tensor:
    """The kernels' fast e4m3 decoding has no NaN, so values that hold one are widened."""
    if values.dtype != torch.float8_e4m3fn:
        return values
    has_nan = values.view(torch.int8).max() == 0x7F or values.view(torch.uint8).max() == 0xFF
    return values.to(torch.float16) if has_nan else values
