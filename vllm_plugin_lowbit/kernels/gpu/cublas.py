"""Products by cuBLAS, on a weight that is plain or is dequantized a few rows at a time."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from vllm_plugin_lowbit.kernels.gpu import tiling
from vllm_plugin_lowbit.kernels.gpu.layout import PANEL_ROWS, Layout, view
from vllm_plugin_lowbit.kernels.gpu.triton_kernels.activations import in_packed_columns
from vllm_plugin_lowbit.weight import ceil_div

FP16_EXPONENT, LOWEST_EXPONENT = 15, -100


def plain_product(x: Tensor, data: Tensor, layout: Layout, bias: Tensor | None) -> Tensor:
    x = in_packed_columns(x, data, layout)
    return _linear(x, view(data, layout, "codes")[: layout.rows, : x.shape[1]], bias)


def fp16_product(x: Tensor, data: Tensor, layout: Layout, bias: Tensor | None) -> Tensor:
    """For bf16 inputs. A power of two brings each token into fp16's range, which has more bits."""
    x = in_packed_columns(x, data, layout)
    _, exponents = x.abs().amax(1, keepdim=True).float().frexp()
    units = (exponents.clamp(min=LOWEST_EXPONENT) - FP16_EXPONENT).float().exp2()
    weight = view(data, layout, "codes")[: layout.rows, : x.shape[1]]
    out = torch.mm((x / units).half(), weight.T, out_dtype=torch.float32).mul_(units)
    return (out if bias is None else out.add_(bias)).to(x.dtype)


def product(
    packed_columns: Callable[[Tensor, Layout, torch.dtype, range], Tensor],
    x: Tensor,
    data: Tensor,
    layout: Layout,
    bias: Tensor | None,
) -> Tensor:
    """`packed_columns` returns the values of some rows, in the dtype of `x`."""
    x = in_packed_columns(x, data, layout)
    first, *others = row_runs(layout)
    if not others:
        return _linear(x, packed_columns(data, layout, x.dtype, first)[:, : x.shape[1]], bias)
    out = x.new_empty(len(x), layout.rows)
    for rows in (first, *others):
        own = out[:, rows.start : rows.stop]
        torch.mm(x, packed_columns(data, layout, x.dtype, rows)[:, : x.shape[1]].T, out=own)
    return out if bias is None else out.add_(bias)


def row_runs(layout: Layout) -> Iterator[range]:
    """Of about equal lengths, so that the last does not leave the GPU half idle."""
    runs = ceil_div(layout.rows * layout.columns, tiling.DEQUANTIZED_AT_ONCE)
    length = ceil_div(layout.rows, runs * PANEL_ROWS) * PANEL_ROWS
    return (range(at, min(at + length, layout.rows)) for at in range(0, layout.rows, length))


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None or bias.dtype == x.dtype:
        return torch.nn.functional.linear(x, weight, bias)
    return torch.nn.functional.linear(x, weight).add_(bias)
