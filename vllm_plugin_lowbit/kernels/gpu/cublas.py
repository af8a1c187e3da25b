"""Products by cuBLAS, on a weight that is plain or has just been dequantized."""

from collections.abc import Callable

import torch

from vllm_plugin_lowbit.kernels.gpu.layout import Layout, view
from vllm_plugin_lowbit.kernels.gpu.triton_kernels.activations import in_packed_columns


def stored_columns(data: torch.Tensor, layout: Layout, dtype: torch.dtype) -> torch.Tensor:
    return view(data, layout, "codes")[: layout.rows]


def product(
    packed_columns: Callable[[torch.Tensor, Layout, torch.dtype], torch.Tensor],
    x: torch.Tensor,
    data: torch.Tensor,
    layout: Layout,
    bias: torch.Tensor | None,
) -> torch.Tensor:
    """`packed_columns` returns the [rows, packed columns] values in the dtype of `x`."""
    x = in_packed_columns(x, data, layout)
    weight = packed_columns(data, layout, x.dtype)[:, : x.shape[1]]
    if bias is None or bias.dtype == x.dtype:
        return torch.nn.functional.linear(x, weight, bias)
    return torch.nn.functional.linear(x, weight).add_(bias)
