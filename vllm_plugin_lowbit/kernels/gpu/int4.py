"""Calls to the CUDA library's int4 kernels."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_plugin_lowbit.kernels.gpu import tiling
from vllm_plugin_lowbit.kernels.gpu.device import gpu_of
from vllm_plugin_lowbit.kernels.gpu.layout import BF16, F16, Layout, offsets_of
from vllm_plugin_lowbit.kernels.gpu.tiling import Group
from vllm_plugin_lowbit.kernels.gpu.triton_kernels.activations import aligned_columns
from vllm_plugin_lowbit.weight import ceil_div

BLOCK_ROWS = 128
TILE_TOKENS = (8, 16, 32, 64)
DTYPE_INDEX = {F16: 1, BF16: 2}  # In csrc/common.h, where fp32 is 0.


class Int4Fields(NamedTuple):
    rows: int
    columns: int
    step: int
    zero: int
    scale_type: int
    minimum_type: int
    outer_scales: int
    outer_minimums: int
    codes: int
    scales: int
    zeros: int
    minimums: int


@functools.cache
def fields_of(layout: Layout) -> Int4Fields:
    at = offsets_of(layout)
    sizes = (layout.rows, layout.columns, layout.group_size, layout.zero)
    types = (DTYPE_INDEX.get(layout.scale_type, 0), DTYPE_INDEX.get(layout.minimum_type, 0))
    sections = (at.outer_scales, at.outer_minimums, at.codes, at.scales, at.zeros, at.minimums)
    return Int4Fields(*sizes, *types, *sections)


def packed_columns(data: Tensor, layout: Layout, dtype: torch.dtype, rows: range) -> Tensor:
    out = data.new_empty((len(rows), layout.columns), dtype=dtype)
    torch.ops.lowbit.cuda_dequantize_packed.default(out, data, fields_of(layout), rows.start)
    return out


def product(x: Tensor, data: Tensor, layout: Layout, bias: Tensor | None) -> Tensor:
    out = x.new_empty(len(x), layout.rows)
    tile = tiling.tile_tokens(len(x), TILE_TOKENS)
    partials = _partials(out, layout, ceil_div(len(x), tile), tile)
    x = aligned_columns(x, data, layout)
    torch.ops.lowbit.cuda_w4a16.default(out, partials, x, data, fields_of(layout), tile, bias)
    return out


def grouped_product(out: Tensor, x: Tensor, data: Tensor, layout: Layout, group: Group) -> None:
    _, slots, experts = group.routes
    torch.ops.lowbit.cuda_w4a16_grouped.default(
        out,
        _partials(out, layout, *slots.shape),
        aligned_columns(x, data, layout, group),
        data,
        fields_of(layout),
        slots,
        experts,
        group.table,
        group.layout_index,
    )


def _partials(out: Tensor, layout: Layout, tiles: int, tile: int) -> Tensor | None:
    blocks = tiles * ceil_div(layout.rows, BLOCK_ROWS)
    splits = tiling.split_count(gpu_of(out.device), blocks, tile, layout.columns)
    shape = (splits, len(out), layout.padded_rows)
    return out.new_empty(shape, dtype=torch.float32) if splits > 1 else None
