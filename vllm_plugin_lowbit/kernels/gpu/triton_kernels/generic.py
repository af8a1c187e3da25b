"""The product for any scheme, dense or grouped by expert. Activations are never quantized."""

import torch
import triton
import triton.language as tl

from vllm_plugin_lowbit.kernels.gpu import tiling
from vllm_plugin_lowbit.kernels.gpu.codebooks import entries_for
from vllm_plugin_lowbit.kernels.gpu.device import gpu_of
from vllm_plugin_lowbit.kernels.gpu.layout import F16, Layout, offsets_of
from vllm_plugin_lowbit.kernels.gpu.tiling import Group, group_arguments
from vllm_plugin_lowbit.kernels.gpu.triton_kernels.activations import in_packed_columns
from vllm_plugin_lowbit.kernels.gpu.triton_kernels.decoding import decode, find_expert

TILE_ROWS = 64
TILE_TOKENS = (16, 64)
SUM_ROWS = 512


@triton.jit(do_not_specialize=["tokens", "splits", "layout_index", "per_input"])
def product_kernel(
    out: tl.tensor,  # [splits, tokens, rows]
    x: tl.tensor,
    data: tl.tensor,
    entries: tl.tensor,
    bias: tl.tensor,
    tokens: tl.tensor,
    x_stride: tl.tensor,
    splits: tl.tensor,
    slots: tl.tensor,
    experts: tl.tensor,
    table: tl.tensor,
    expert_count: tl.tensor,
    layout_index: tl.tensor,
    per_input: tl.tensor,
    inputs: tl.constexpr,
    layout: tl.constexpr,
    at: tl.constexpr,
    tile_tokens: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    row_tiles: tl.constexpr = (layout.rows + tile_rows - 1) // tile_rows
    tile, split = tl.program_id(0) // row_tiles, tl.program_id(1)
    rows = tl.program_id(0) % row_tiles * tile_rows + tl.arange(0, tile_rows)
    routes = tile * tile_tokens + tl.arange(0, tile_tokens)
    if slots is not None:
        offset = find_expert(table, tl.load(experts + tile), expert_count, layout_index)
        if offset < 0:
            return
        data += offset
        routes = tl.load(slots + routes)
    is_route = (routes >= 0) & (routes < tokens)
    x_rows = x + (routes // per_input).to(tl.int64) * x_stride
    # Rows of padding are there to be read, and a mask that ends on a panel keeps the loads wide.
    is_stored = rows < at.padded_rows - layout.first_row

    # The weight is the first operand, which tensor cores take from registers.
    sums = tl.zeros((tile_rows, tile_tokens), tl.float32)
    stages: tl.constexpr = layout.columns // tile_columns
    for stage in range(split * stages // splits, (split + 1) * stages // splits):
        columns = stage * tile_columns + tl.arange(0, tile_columns)
        is_input = is_route[None, :] & (columns < inputs)[:, None]
        x_tile = tl.load(x_rows[None, :] + columns[:, None], is_input, other=0.0)
        weight = decode(
            data, entries, rows, is_stored, stage * tile_columns, layout, at, tile_columns
        )
        sums = tl.dot(weight.to(x_tile.dtype), x_tile, sums, input_precision="ieee")

    is_row = rows < layout.rows
    if bias is not None:
        sums += tl.load(bias + rows, is_row).to(tl.float32)[:, None]
    lines = (split * tokens + routes).to(tl.int64) * layout.rows
    tl.store(out + lines[None, :] + rows[:, None], sums, is_row[:, None] & is_route[None, :])


@triton.jit(do_not_specialize=["tokens", "splits", "layout_index"])
def sum_splits_kernel(
    out: tl.tensor,
    partials: tl.tensor,
    bias: tl.tensor,
    tokens: tl.tensor,
    row_count: tl.tensor,
    splits: tl.tensor,
    ids: tl.tensor,
    table: tl.tensor,
    expert_count: tl.tensor,
    layout_index: tl.tensor,
    tile_rows: tl.constexpr,
) -> None:
    route = tl.program_id(0).to(tl.int64)
    rows = tl.program_id(1) * tile_rows + tl.arange(0, tile_rows)
    is_row = rows < row_count
    if ids is not None:
        is_row &= find_expert(table, tl.load(ids + route), expert_count, layout_index) >= 0
    sums = tl.zeros((tile_rows,), tl.float32)
    for split in range(splits):
        sums += tl.load(partials + (split * tokens + route) * row_count + rows, is_row)
    if bias is not None:
        sums += tl.load(bias + rows, is_row).to(tl.float32)
    tl.store(out + route * row_count + rows, sums, is_row)


def product(
    x: torch.Tensor, data: torch.Tensor, layout: Layout, bias: torch.Tensor | None
) -> torch.Tensor:
    out = x.new_empty(len(x), layout.rows)
    write_product(out, x, data, layout, None, bias)
    return out


def write_product(
    out: torch.Tensor,
    x: torch.Tensor,
    data: torch.Tensor,
    layout: Layout,
    group: Group | None,
    bias: torch.Tensor | None = None,
) -> None:
    gpu, tokens = gpu_of(x.device), len(out)
    x = in_packed_columns(x, data, layout, group)
    if group:
        tiles, tile = group.routes.slots.shape
    else:
        tile = tiling.tile_tokens(tokens, TILE_TOKENS)
        tiles = triton.cdiv(tokens, tile)
    blocks = tiles * triton.cdiv(layout.rows, TILE_ROWS)
    splits = tiling.split_count(gpu, blocks, tile, layout.columns)
    partials = out if splits == 1 else out.new_empty((splits, *out.shape), dtype=torch.float32)
    # Without tensor cores, or with wide codes, a longer tile overflows registers or shared memory.
    has_tensor_cores = x.itemsize == 2 and gpu.capability >= 80
    is_narrow = layout.code_type < F16
    ids, *stack = group_arguments(group)
    product_kernel[blocks, splits](
        *(partials, x, data, entries_for(data, layout)),
        *(bias if splits == 1 else None, tokens, x.stride(0), splits),
        *(group.routes[1:] if group else (None, None)),
        *stack,
        per_input=tokens // len(x),
        inputs=x.shape[1],
        layout=layout,
        at=offsets_of(layout),
        tile_tokens=tile,
        tile_rows=TILE_ROWS,
        tile_columns=(128 if is_narrow and tile == 16 else 64) if has_tensor_cores else 32,
        num_warps=4 if has_tensor_cores else 8,
        maxnreg=255,  # Left to guess, ptxas spills a few to fit one more block.
    )
    if splits > 1:
        sum_splits_kernel[tokens, triton.cdiv(layout.rows, SUM_ROWS)](
            out, partials, bias, tokens, layout.rows, splits, ids, *stack, SUM_ROWS
        )
