"""Rows of any packed weight as floats."""

import torch
import triton
import triton.language as tl

from vllm_plugin_lowbit.kernels.gpu.codebooks import entries_for
from vllm_plugin_lowbit.kernels.gpu.layout import COLUMN_MULTIPLE, PANEL_ROWS, Layout, offsets_of
from vllm_plugin_lowbit.kernels.gpu.triton_kernels.decoding import decode


@triton.jit(do_not_specialize=["count", "first"])
def dequantize_kernel(
    out: tl.tensor,
    data: tl.tensor,
    entries: tl.tensor,
    ids: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    width: tl.constexpr,
    scatters: tl.constexpr,
    layout: tl.constexpr,
    at: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    column_tiles: tl.constexpr = layout.columns // tile_columns
    lines = tl.program_id(0) // column_tiles * tile_rows + tl.arange(0, tile_rows)
    start = tl.program_id(0) % column_tiles * tile_columns
    if ids is None:
        is_stored = first + lines < at.padded_rows - layout.first_row
        values = decode(data, entries, first + lines, is_stored, start, layout, at, tile_columns)
    else:
        rows = tl.load(ids + lines, lines < count, other=0)
        is_row = (rows >= 0) & (rows < layout.rows)
        values = decode(data, entries, rows, is_row, start, layout, at, tile_columns)
        # To raise an error, the host would have to wait for the ids.
        values = tl.where(is_row[:, None], values, float("nan"))
    columns = start + tl.arange(0, tile_columns)
    if scatters:
        columns = tl.load((data + at.column_map).to(tl.pointer_type(tl.int32)) + columns)
        is_column = columns >= 0
    else:
        is_column = columns < width
    places = lines.to(tl.int64)[:, None] * width + columns[None, :]
    tl.store(out + places, values, (lines < count)[:, None] & is_column[None, :])


def packed_columns(
    data: torch.Tensor, layout: Layout, dtype: torch.dtype, rows: range
) -> torch.Tensor:
    out = data.new_empty((len(rows), layout.columns), dtype=dtype)
    return _fill(out, data, layout, rows, scatters=False)


def input_columns(
    data: torch.Tensor, layout: Layout, dtype: torch.dtype, rows: torch.Tensor | range
) -> torch.Tensor:
    scatters = bool(layout.has_column_map)
    allocate = data.new_zeros if scatters else data.new_empty  # A shard may not read every input.
    return _fill(allocate((len(rows), layout.inputs), dtype=dtype), data, layout, rows, scatters)


def _fill(
    out: torch.Tensor,
    data: torch.Tensor,
    layout: Layout,
    rows: torch.Tensor | range,
    scatters: bool,
) -> torch.Tensor:
    ids_and_first = (None, rows.start) if isinstance(rows, range) else (rows, 0)
    if blocks := triton.cdiv(len(out), PANEL_ROWS) * (layout.columns // COLUMN_MULTIPLE):
        dequantize_kernel[(blocks,)](
            *(out, data, entries_for(data, layout), *ids_and_first, *out.shape, scatters),
            *(layout, offsets_of(layout), PANEL_ROWS, COLUMN_MULTIPLE),
        )
    return out
