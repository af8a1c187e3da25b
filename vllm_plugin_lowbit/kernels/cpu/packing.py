"""Fits any `QuantizedWeight` to the one shape that the CPU kernels read.

They want runs of 16 to 128 columns with one scale a row. Larger groups and blocks repeat their
scales, and groups that are cut or of an awkward size are padded with columns that multiply zero.
"""

import contextlib
import mmap
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from vllm_plugin_lowbit.kernels.cpu import layout as constants
from vllm_plugin_lowbit.kernels.cpu.layout import Layout
from vllm_plugin_lowbit.kernels.cpu.library import native
from vllm_plugin_lowbit.weight import Grid, QuantizedWeight, ceil_div

PADDING = -1


def allocate(size: int) -> torch.Tensor:
    """Memory of its own, on huge pages, where loading's short-lived tensors leave no holes."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # Some kernels are built without huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


def pack(weight: QuantizedWeight) -> tuple[torch.Tensor, Layout]:
    data, layout, *sources = pack_arguments(weight)
    torch.ops.lowbit.pack(data, layout, *sources)
    return data, layout


def pack_arguments(weight: QuantizedWeight) -> tuple:
    step, code_columns = _place_columns(weight)
    input_columns = _input_columns(weight, code_columns)
    values = _describe_values(weight)
    rows = torch.arange(weight.out_features)
    # A last step of nothing but padding borrows the scales of column 0.
    step_columns = code_columns[::step].clamp(min=0)
    scales, row_scales = _split_scales(weight, rows, step_columns)
    zeros = weight.zero.at(rows, step_columns) if isinstance(weight.zero, Grid) else None
    layout = Layout(
        rows=weight.out_features,
        inputs=weight.in_features,
        columns=len(code_columns),
        code=values.code,
        value_bits=values.bits,
        step=step,
        scale_type=constants.NO_SCALES if scales is None else constants.SCALE_TYPES[scales.dtype],
        has_zeros=int(zeros is not None),
        zero=values.zero,
        has_column_map=int(input_columns is not None),
    )
    return (
        allocate(native.packed_bytes(layout)),
        layout,
        values.codes,
        code_columns,
        input_columns,
        values.table,
        row_scales * values.unit,
        None if scales is None else scales.contiguous().view(torch.uint8),
        None if zeros is None else zeros.contiguous(),
    )


def can_append(first: tuple[torch.Tensor, Layout], second: tuple[torch.Tensor, Layout]) -> bool:
    (first_data, layout), (second_data, second_layout) = first, second
    header = native.header_bytes(layout)
    return (
        layout.rows % constants.PANEL_ROWS == 0
        and layout == second_layout._replace(rows=layout.rows)
        and torch.equal(first_data[:header], second_data[:header])
    )


def append(parts: Sequence[tuple[torch.Tensor, Layout]]) -> tuple[torch.Tensor, Layout]:
    """Joins the rows of parts that `can_append` accepts one after another."""
    (first, layout), *rest = parts
    header = native.header_bytes(layout)
    layout = layout._replace(rows=sum(part_layout.rows for _, part_layout in parts))
    pieces = [first, *(data[header:] for data, _ in rest)]
    return torch.cat(pieces, out=allocate(native.packed_bytes(layout))), layout


def stack(parts: Sequence[tuple[torch.Tensor, Layout] | None]) -> tuple[torch.Tensor, torch.Tensor]:
    """All their bytes, and for each its offset and its layout, or -1 if it is absent."""
    pieces, table, size = [], [], 0
    for part in parts:
        table.append([-1] * (1 + len(Layout._fields)) if part is None else [size, *part[1]])
        if part is not None:
            pieces.append(part[0])
            size += len(part[0])
    if not pieces:
        raise ValueError("a stack needs at least one expert")
    return torch.cat(pieces, out=allocate(size)), torch.tensor(table)


def _place_columns(weight: QuantizedWeight) -> tuple[int, torch.Tensor]:
    """Returns the step, and the column of `codes` that each packed column holds."""
    count = weight.codes.shape[1]
    columns = torch.arange(count)
    starts_run = columns == 0
    for grid in weight.grids:
        starts_run |= (columns + grid.column_start) % grid.columns == 0
    starts = columns[starts_run]
    lengths = torch.diff(starts, append=torch.tensor([count]))
    step = _choose_step(lengths)
    padded = -(-lengths // step) * step
    shifts = (padded.cumsum(0) - padded - starts).repeat_interleave(lengths)
    width = ceil_div(count + int(shifts[-1]), constants.CHUNK_COLUMNS) * constants.CHUNK_COLUMNS
    placed = torch.full((width,), PADDING, dtype=torch.int32)
    placed[columns + shifts] = columns.int()
    return step, placed


def _choose_step(run_lengths: torch.Tensor) -> int:
    """Weighs the padding of a long step against the bytes and the time of more scales."""
    step_cost_in_columns = 8

    def cost(step: int) -> int:
        padding = int((-run_lengths[:-1] % step).sum())
        return padding + step_cost_in_columns * int((-(-run_lengths // step)).sum())

    return min(constants.STEPS, key=cost)


def _input_columns(weight: QuantizedWeight, code_columns: torch.Tensor) -> torch.Tensor | None:
    if weight.permutation is not None:
        inputs = weight.permutation.int()[code_columns]
        return inputs.masked_fill_(code_columns == PADDING, PADDING)
    last = weight.in_features - 1
    return None if code_columns[last] == last else code_columns


def _split_scales(
    weight: QuantizedWeight, rows: torch.Tensor, step_columns: torch.Tensor
) -> tuple[torch.Tensor | None, torch.Tensor]:
    """Returns the scales that change along a row, one a step, and those that do not."""
    row_scales = torch.ones(len(rows), dtype=torch.float32)
    varying = []
    for grid in weight.scales:
        if grid.values.shape[1] == 1:
            row_scales *= grid.at(rows, step_columns[:1])[:, 0].float()
        else:
            varying.append(grid.at(rows, step_columns))
    if not varying:
        return None, row_scales
    if len(varying) == 1 and varying[0].dtype in constants.SCALE_TYPES:
        return _without_e4m3_nan(varying[0]), row_scales
    return torch.stack([level.float() for level in varying]).prod(0), row_scales


@dataclass(frozen=True)
class _Values:
    """How the kernels turn a code into `unit` times an integer or a float."""

    codes: torch.Tensor
    code: int
    bits: int = 8
    zero: int = 0
    table: torch.Tensor | None = None
    unit: float = 1.0


def _describe_values(weight: QuantizedWeight) -> _Values:
    if weight.bits is None:
        codes = _without_e4m3_nan(weight.codes)
        return _Values(codes, constants.FLOAT_CODES[codes.dtype])
    if weight.table is None:
        zero = 0 if isinstance(weight.zero, Grid) else weight.zero
        return _Values(weight.codes, constants.INTEGER_CODE, weight.bits, zero)
    denominator = max(float(value).as_integer_ratio()[1] for value in weight.table)
    entries = [int(value * denominator) for value in weight.table]
    zero = -min(0, *entries)
    if (span := max(0, *entries) + zero) > 255:
        raise ValueError("a table's values must be 8-bit integers times one power of two")
    table = torch.tensor([entry + zero for entry in entries], dtype=torch.uint8)
    bits = max(2, span.bit_length())
    return _Values(weight.codes, constants.TABLE_CODE, bits, zero, table, 1 / denominator)


def _without_e4m3_nan(values: torch.Tensor) -> torch.Tensor:
    """The kernels' fast e4m3 decoding has no NaN, so values that hold one are widened."""
    if values.dtype != torch.float8_e4m3fn:
        return values
    has_nan = values.view(torch.int8).max() == 0x7F or values.view(torch.uint8).max() == 0xFF
    return values.to(torch.float16) if has_nan else values
