"""Products on FP8 tensor cores, which round the activations to e4m3 too."""

import torch
from torch import Tensor

from vllm_plugin_lowbit.kernels.gpu import tiling
from vllm_plugin_lowbit.kernels.gpu.device import gpu_of
from vllm_plugin_lowbit.kernels.gpu.layout import FP8_BLOCK, Layout, view
from vllm_plugin_lowbit.kernels.gpu.triton_kernels.activations import (
    aligned_columns,
    in_packed_columns,
    quantize_tokens,
)
from vllm_plugin_lowbit.weight import ceil_div

TOKEN_MULTIPLE = 4  # As in csrc/cuda/fp8/block_fp8.h.


def quantize_blocks(x: Tensor, columns: int) -> tuple[Tensor, Tensor]:
    """Codes as bytes, padded with zeros, and [blocks, tokens] scales."""
    tokens = ceil_div(len(x), TOKEN_MULTIPLE) * TOKEN_MULTIPLE
    codes = x.new_empty((tokens, columns), dtype=torch.uint8)
    scales = x.new_empty((columns // FP8_BLOCK, tokens), dtype=torch.float32)
    torch.ops.lowbit.cuda_quantize_blocks.default(codes, scales, x)
    return codes, scales


def block_product(x: Tensor, data: Tensor, layout: Layout, bias: Tensor | None) -> Tensor:
    codes, scales = quantize_blocks(aligned_columns(x, data, layout), layout.columns)
    out = x.new_empty(len(codes), layout.padded_rows)
    torch.ops.lowbit.cuda_block_fp8.default(
        out,
        codes,
        scales,
        view(data, layout, "codes", torch.uint8),
        view(data, layout, "scales"),
        len(codes) <= tiling.SWAPPED_FP8_TOKENS,
        gpu_of(x.device).multiprocessors,
    )
    return _unpadded(out[: len(x)], layout, bias)


def row_scaled_product(x: Tensor, data: Tensor, layout: Layout, bias: Tensor | None) -> Tensor:
    """A scale for the whole tensor goes by rows too: the parts of a fused layer keep their own."""
    static = view(data, layout, "input_scale") if layout.has_input_scale else None
    codes, scales = quantize_tokens(in_packed_columns(x, data, layout), layout.columns, static)
    weight, weight_scales = view(data, layout, "codes"), view(data, layout, "row_scales")
    out = torch._scaled_mm(codes, weight.T, scales, weight_scales[None], out_dtype=x.dtype)
    return _unpadded(out, layout, bias)


def _unpadded(out: Tensor, layout: Layout, bias: Tensor | None) -> Tensor:
    if layout.padded_rows != layout.rows:
        real = out.narrow(1, layout.first_row, layout.rows)
        out = real.clone(memory_format=torch.contiguous_format)
    return out if bias is None else out.add_(bias)
