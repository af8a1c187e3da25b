"""Products with, and rows of, one packed weight."""

from collections.abc import Sequence
from typing import Literal, get_args

import torch

from vllm_plugin_lowbit.kernels.packed import PackedWeight

Activations = Literal["auto", "float"]


def may_quantize(activations: Activations) -> bool:
    if activations not in ("auto", "float"):
        raise ValueError(f"activations is {activations!r}. Choose from {get_args(Activations)}.")
    return activations == "auto"


def with_unit_stride(x: torch.Tensor) -> torch.Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def linear(
    x: torch.Tensor,
    weight: PackedWeight,
    bias: torch.Tensor | None = None,
    *,
    activations: Activations = "auto",
) -> torch.Tensor:
    """`x @ weight.T + bias` in the dtype of `x`, summed in fp32.

    With `activations="auto"`, a CPU rounds the inputs of integer weights to int8, and a GPU may
    round those of FP8 weights to FP8. On a CPU, a row's result has the same bits whatever the batch
    and the number of threads. An `x` whose last dimension is strided is copied first.
    """
    quantize = may_quantize(activations)
    if x.shape[-1:] != (weight.in_features,):
        raise ValueError(f"x has shape {list(x.shape)}, but the weight takes {weight.in_features}")
    rows = with_unit_stride(x if x.dim() == 2 else x.reshape(-1, weight.in_features))
    out = torch.ops.lowbit.linear.default(rows, weight.data, tuple(weight.layout), bias, quantize)
    return out if x.dim() == 2 else out.view(*x.shape[:-1], weight.out_features)


def embedding(
    ids: torch.Tensor, weight: PackedWeight, dtype: torch.dtype = torch.float32
) -> torch.Tensor:
    """The rows of `weight` that `ids` names, in a new last dimension."""
    if ids.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"ids must be int32 or int64, not {ids.dtype}")
    rows = torch.ops.lowbit.embedding.default(
        ids.long().contiguous(), weight.data, tuple(weight.layout), dtype
    )
    return rows.view(*ids.shape, weight.in_features)


def dequantize(weight: PackedWeight, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """The whole [out_features, in_features] matrix."""
    return torch.ops.lowbit.dequantize.default(weight.data, tuple(weight.layout), dtype)


def fused_linear(
    x: torch.Tensor,
    parts: Sequence[PackedWeight],
    bias: torch.Tensor | None,
    activations: Activations,
) -> torch.Tensor:
    """`linear` for a weight whose rows are split among parts of different schemes."""
    if len(parts) == 1:
        return linear(x, parts[0], bias, activations=activations)
    sizes = [part.out_features for part in parts]
    biases = [None] * len(parts) if bias is None else bias.split(sizes)
    pairs = zip(parts, biases, strict=True)
    return torch.cat([linear(x, *pair, activations=activations) for pair in pairs], dim=-1)
