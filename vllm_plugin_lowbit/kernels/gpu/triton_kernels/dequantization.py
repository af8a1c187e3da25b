"""Rows of any packed weight as floats."""

import torch
import triton
import triton.language as tl

from vllm_plugin_lowbit.kernels.gpu.layout import COLUMN_MULTIPLE, PANEL_ROWS, Layout, offsets_of
from vllm_plugin_lowbit.kernels.gpu.triton_kernels.decoding import decode


@triton.jit(do_not_specialize=["count"])
def dequantize_kernel(
    out: tl.tensor,
    data: tl.tensor,
    ids: tl.tensor,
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
        is_stored = lines < at.padded_rows - layout.first_row
        values = decode(data, lines, is_stored, start, layout, at, tile_columns)
    else:
        rows = tl.load(ids + lines, lines < count, other=0)
        is_row = (rows >= 0) & (rows < layout.rows)
        values = decode(data, rows, is_row, start, layout, at, tile_columns)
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


def packed_columns(data: torch.Tensor, layout: Layout, dtype: torch.dtype) -> torch.Tensor:
    out = data.new_empty((layout.rows, layout.columns), dtype=dtype)
    return _fill(out, data, layout, None, scatters=False)


def input_columns(
    data: torch.Tensor, layout: Layout, dtype: torch.dtype, ids: torch.Tensor | None = None
) -> torch.Tensor:
    """The rows that `ids` names, or all."""
    scatters = bool(layout.has_column_map)
    allocate = data.new_zeros if scatters else data.new_empty  # A shard may not read every input.
    out = allocate((layout.rows if ids is None else len(ids), layout.inputs), dtype=dtype)
    return _fill(out, data, layout, ids, scatters)


def _fill(
    out: torch.Tensor, data: torch.Tensor, layout: Layout, ids: torch.Tensor | None, scatters: bool
) -> torch.Tensor:
    if blocks := triton.cdiv(len(out), PANEL_ROWS) * (layout.columns // COLUMN_MULTIPLE):
        dequantize_kernel[(blocks,)](
            *(out, data, ids, *out.shape, scatters),
            *(layout, offsets_of(layout), PANEL_ROWS, COLUMN_MULTIPLE),
        )
    return out
