"""Multi-head latent attention on packed weights, and the indexer of its sparse form.

Both read a latent cache of one head, which `attention.write_cache` fills. csrc/cpu/latent.h says
how the absorbed and the expanded form differ.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_plugin_lowbit.kernels.attention import Sequences
from vllm_plugin_lowbit.kernels.dense import with_unit_stride
from vllm_plugin_lowbit.kernels.operators import PackedExperts, shape_of
from vllm_plugin_lowbit.options import Activations, may_quantize


class LatentHeads(NamedTuple):
    """The two matrices of each head that widen a latent, stacked like experts."""

    keys: PackedExperts  # [key size, latent size], or the other way round if they are turned.
    values: PackedExperts  # [value size, latent size]
    keys_are_turned: bool


class Adapters(NamedTuple):
    """LoRA's factors as vLLM stacks them, with each head's keys before its values."""

    a: Tensor
    b: Tensor
    slots: Tensor  # Of each token, or -1.


def latent_attention(
    query: Tensor,
    cache: Tensor,
    sequences: Sequences,
    heads: LatentHeads,
    *,
    scale: float,
    window: int | None = None,
    activations: Activations = "auto",
    expanded: Tensor | None = None,
    chosen: Tensor | None = None,
    adapters: Adapters | None = None,
) -> Tensor:
    """Takes [tokens, heads, key size + rotated size], and gives [tokens, heads, value size].

    `expanded` has, in int32, a range of positions for each sequence that take the expanded form,
    unless they have a window, a choice or an adapter. `chosen` is what `choose_keys` returned.
    """
    out = query.new_empty((*query.shape[:2], shape_of(heads.values.layouts)[0]))
    torch.ops.lowbit.latent_attention.default(
        out,
        with_unit_stride(query),
        cache,
        *sequences.tensors(),
        *heads.keys,
        *heads.values,
        heads.keys_are_turned,
        scale,
        window or 0,
        may_quantize(activations),
        expanded,
        chosen,
        *adapters or (None, None, None),
    )
    return out


def choose_keys(
    query: Tensor, weights: Tensor, cache: Tensor, sequences: Sequences, count: int
) -> Tensor:
    """For each token, the `count` positions with the largest sum of weights * relu(query . key).

    They come in rising order, and then -1 if the token sees fewer. They are fp32, like every value
    of a step plan.
    """
    chosen = query.new_empty((len(query), count), dtype=torch.float32)
    operands = with_unit_stride(query), with_unit_stride(weights), cache
    torch.ops.lowbit.choose_keys.default(chosen, *operands, *sequences.tensors())
    return chosen
