"""Causal attention over a paged cache, and attention within sequences that have none.

A cache is [blocks, heads, block size, key size + value size]. The order inside a page is the
kernels' own, so only `write_cache` may fill it. A latent cache has room for keys alone: it is
written without values, and the start of each key is read as its value. Either may be FP8.
"""

from dataclasses import dataclass

import torch

import vllm_plugin_lowbit.kernels.cpu.library  # noqa: F401  (defines the operators)
from vllm_plugin_lowbit.kernels.dense import with_unit_stride

BLOCK_SIZE_MULTIPLE = 16
MAX_HEAD_SIZE = 1024


@dataclass
class Sequences:
    """One step's batch, in int32. A sequence's queries are its last tokens."""

    query_starts: torch.Tensor  # [sequences + 1]
    lengths: torch.Tensor  # [sequences]
    block_table: torch.Tensor  # [sequences, blocks]

    def tensors(self) -> tuple[torch.Tensor, ...]:
        return self.query_starts, self.lengths, self.block_table


def write_cache(
    cache: torch.Tensor, keys: torch.Tensor, values: torch.Tensor | None, slots: torch.Tensor
) -> None:
    """Stores [tokens, heads, size] keys and values. A negative slot skips its token."""
    values = None if values is None else with_unit_stride(values)
    torch.ops.lowbit.write_cache.default(cache, with_unit_stride(keys), values, slots)


def paged_attention(
    out: torch.Tensor,
    query: torch.Tensor,
    cache: torch.Tensor,
    sequences: Sequences,
    *,
    scale: float,
    window: int | None = None,
    soft_cap: float | None = None,
    alibi_slopes: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    last_visible: torch.Tensor | None = None,
) -> None:
    """Fills `out`. `window` counts a query's own token; slopes and sinks are fp32, one a head.

    `last_visible` is the last position that each query sees, in int32. By default it is its own.
    """
    operands = with_unit_stride(query), cache, *sequences.tensors()
    settings = scale, window or 0, soft_cap or 0.0, alibi_slopes, sinks, last_visible
    torch.ops.lowbit.paged_attention.default(out, *operands, *settings)


def encoder_attention(
    out: torch.Tensor,
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    query_starts: torch.Tensor,
    *,
    scale: float,
    window: int | None = None,
    soft_cap: float | None = None,
    distance_biases: torch.Tensor | None = None,
) -> None:
    """Fills `out`. Each token sees its whole sequence, or those less than `window` away.

    `distance_biases` is fp32 [heads, 2 * reach + 1], and is added to the scores before any cap. Its
    middle is for a query's own key, and its ends also serve the keys that are further away.
    """
    heads = map(with_unit_stride, (query, keys, values))
    settings = scale, window or 0, soft_cap or 0.0, distance_biases
    torch.ops.lowbit.encoder_attention.default(out, *heads, query_starts, *settings)
