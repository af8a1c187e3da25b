"""What each operator returns, for torch.compile and fake tensors.

Operators that only write to their arguments get theirs from torch.
"""

from collections.abc import Sequence

import torch

import vllm_plugin_lowbit.kernels.cpu.library  # noqa: F401  (defines the operators)
from vllm_plugin_lowbit.kernels.cpu.layout import Layout


@torch.library.register_fake("lowbit::dequantize")
def _dequantize(packed: torch.Tensor, layout: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    fields = Layout(*layout)
    return packed.new_empty((fields.rows, fields.inputs), dtype=dtype)


@torch.library.register_fake("lowbit::embedding")
def _embedding(
    ids: torch.Tensor, packed: torch.Tensor, layout: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    return packed.new_empty((ids.numel(), Layout(*layout).inputs), dtype=dtype)


@torch.library.register_fake("lowbit::linear")
def _linear(
    x: torch.Tensor,
    packed: torch.Tensor,
    layout: Sequence[int],
    bias: torch.Tensor | None,
    quantize_activations: bool,
) -> torch.Tensor:
    return x.new_empty((x.shape[0], Layout(*layout).rows))


@torch.library.register_fake("lowbit::moe")
def _moe(x: torch.Tensor, *experts_and_routes: object) -> torch.Tensor:
    return x.new_empty(x.shape)


@torch.library.register_fake("lowbit::dequant_int4")
def _dequant_int4(
    qweight: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None, signed: bool
) -> torch.Tensor:
    return scales.new_empty((*qweight.shape[:2], 2 * qweight.shape[2]))
