"""Products with one weight, and its values."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vllm_plugin_lowbit.kernels import backends
from vllm_plugin_lowbit.kernels.packed import PackedWeight
from vllm_plugin_lowbit.options import Activations, may_quantize


def with_unit_stride(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def linear(
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None = None,
    *,
    activations: Activations = "auto",
) -> Tensor:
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


def embedding(ids: Tensor, weight: PackedWeight, dtype: torch.dtype = torch.float32) -> Tensor:
    """The rows of `weight` that `ids` names, in a new last dimension."""
    if ids.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"ids must be int32 or int64, not {ids.dtype}")
    rows = torch.ops.lowbit.embedding.default(
        ids.long().contiguous(), weight.data, tuple(weight.layout), dtype
    )
    return rows.view(*ids.shape, weight.in_features)


def dequantize(weight: PackedWeight, dtype: torch.dtype = torch.float32) -> Tensor:
    """The whole [out_features, in_features] matrix."""
    return torch.ops.lowbit.dequantize.default(weight.data, tuple(weight.layout), dtype)


def fused_linear(
    x: Tensor, parts: Sequence[PackedWeight], bias: Tensor | None, activations: Activations
) -> Tensor:
    """`linear` for a weight whose rows are split among parts of different schemes."""
    if len(parts) == 1:
        return linear(x, parts[0], bias, activations=activations)
    sizes = [part.out_features for part in parts]
    biases = [None] * len(parts) if bias is None else bias.split(sizes)
    pairs = zip(parts, biases, strict=True)
    return torch.cat([linear(x, *pair, activations=activations) for pair in pairs], dim=-1)


def dequant_int4(
    qweight: Tensor, scales: Tensor, zeros: Tensor | None = None, signed: bool = False
) -> Tensor:
    """Returns [E, N, K] in the dtype of `scales`.

    Args:
        qweight: uint8 [E, N, K / 2], low nibble first.
        scales: [E, N, groups], each covering K / groups consecutive columns.
        zeros: uint8 [E, N / 2, groups], two rows to a byte, low nibble first. None means 8.
        signed: Reads the nibbles as two's complement, with no zero point.
    """
    if not qweight.is_meta:  # With no packed weight, nothing else has loaded the backend.
        backends.backend_for(qweight.device)
    zeros = None if zeros is None else zeros.contiguous()
    return torch.ops.lowbit.dequant_int4.default(
        qweight.contiguous(), scales.contiguous(), zeros, signed
    )
