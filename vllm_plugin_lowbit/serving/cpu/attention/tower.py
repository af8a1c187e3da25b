"""Attention among the patches of each image."""

import torch

from vllm_plugin_lowbit.kernels.attention import encoder_attention
from vllm_plugin_lowbit.serving.cpu.attention.encoder import starts_in_use

Tensor = torch.Tensor


def even_starts(images: int, patches: int) -> Tensor:
    return torch.arange(images + 1, dtype=torch.int32) * patches


def within_images(
    query: Tensor, keys: Tensor, values: Tensor, scale: float, starts: Tensor | None = None
) -> Tensor:
    """Of [images, patches, heads, size]. `starts` cuts a single row into images or windows."""
    starts = starts_in_use(starts)
    if starts is None:
        starts = even_starts(*query.shape[:2])
    out = query.new_empty(*query.shape[:3], values.shape[3])
    query, keys, values = (each.flatten(0, 1) for each in (query, keys, values))
    encoder_attention(out.flatten(0, 1), query, keys, values, starts.int(), scale=scale)
    return out
