"""Getting activations ready for a product: reordering their columns, and rounding them to FP8."""

import torch
import triton
import triton.language as tl

from vllm_plugin_lowbit.kernels.gpu.layout import Layout, offsets_of
from vllm_plugin_lowbit.kernels.gpu.tiling import Group, group_arguments
from vllm_plugin_lowbit.kernels.gpu.triton_kernels.decoding import find_expert, load_as

TILE_COLUMNS = 2048
LARGEST_E4M3 = tl.constexpr(448.0)


@triton.jit(do_not_specialize=["layout_index", "per_input"])
def gather_kernel(
    out: tl.tensor,
    x: tl.tensor,
    data: tl.tensor,
    x_stride: tl.tensor,
    width: tl.tensor,
    ids: tl.tensor,
    table: tl.tensor,
    expert_count: tl.tensor,
    layout_index: tl.tensor,
    per_input: tl.tensor,
    map_offset: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    route = tl.program_id(0).to(tl.int64)
    if ids is not None:
        offset = find_expert(table, tl.load(ids + route), expert_count, layout_index)
        if offset < 0:
            return
        data += offset
    columns = tl.program_id(1) * tile_columns + tl.arange(0, tile_columns)
    inputs = load_as(data + map_offset, tl.int32, columns, columns < width)
    values = tl.load(x + route // per_input * x_stride + inputs, inputs >= 0, other=0.0)
    tl.store(out + route * width + columns, values, columns < width)


def in_packed_columns(
    x: torch.Tensor, data: torch.Tensor, layout: Layout, group: Group | None = None
) -> torch.Tensor:
    """Gathers the inputs of an act-order or cut weight. Each expert has its own order."""
    if not layout.has_column_map:
        return x
    out = x.new_empty(len(group.routes.ids) if group else len(x), layout.columns)
    gather_kernel[len(out), triton.cdiv(layout.columns, TILE_COLUMNS)](
        *(out, x, data, x.stride(0), layout.columns, *group_arguments(group)),
        *(len(out) // len(x), offsets_of(layout).column_map, TILE_COLUMNS),
    )
    return out


def aligned_columns(
    x: torch.Tensor, data: torch.Tensor, layout: Layout, group: Group | None = None
) -> torch.Tensor:
    """`in_packed_columns`, in rows that the CUDA kernels can read 16 bytes at a time."""
    x = in_packed_columns(x, data, layout, group)
    if all(size % 8 == 0 for size in (x.shape[1], x.stride(0), x.storage_offset())):
        return x
    padded = x.new_zeros(len(x), layout.columns)
    padded[:, : x.shape[1]].copy_(x)
    return padded


@triton.jit
def quantize_kernel(
    codes: tl.tensor,
    scales: tl.tensor,
    x: tl.tensor,
    static_scale: tl.tensor,
    x_stride: tl.tensor,
    inputs: tl.constexpr,
    width: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    tile = tl.arange(0, tile_columns)
    x += token * x_stride
    if static_scale is not None:
        scale = tl.load(static_scale)
    else:
        ranges = tl.full((tile_columns,), 1e-30, tl.float32)  # A row of zeros gets a scale too.
        for start in range(0, inputs, tile_columns):
            values = tl.load(x + start + tile, start + tile < inputs, other=0.0).to(tl.float32)
            ranges = tl.maximum(ranges, tl.abs(values))
        scale = tl.max(ranges, 0) / LARGEST_E4M3
    tl.store(scales + token, scale)
    for start in range(0, width, tile_columns):
        values = tl.load(x + start + tile, start + tile < inputs, other=0.0).to(tl.float32)
        # The conversion saturates. Adding 0 times the value keeps an infinity from passing as 448.
        rounded = (values / scale + 0.0 * values).to(tl.float8e4nv)
        tl.store(codes + token * width + start + tile, rounded, start + tile < width)


def quantize_tokens(
    x: torch.Tensor, width: int, static_scale: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """e4m3 codes, padded with zeros to `width`, and a scale for each token. It needs sm_89."""
    codes = x.new_empty((len(x), width), dtype=torch.float8_e4m3fn)
    scales = x.new_empty((len(x), 1), dtype=torch.float32)
    quantize_kernel[(len(x),)](
        codes, scales, x, static_scale, x.stride(0), x.shape[1], width, TILE_COLUMNS
    )
    return codes, scales
