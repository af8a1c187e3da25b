"""A paged batch with scattered blocks, and attention over it in float64."""

from dataclasses import dataclass

import torch

from vllm_plugin_lowbit.kernels import attention
from vllm_plugin_lowbit.weight import ceil_div


@dataclass
class Batch:
    queries: list  # Of each sequence, for all its tokens: [length, heads, size]
    keys: list
    values: list
    cache: torch.Tensor
    block_table: torch.Tensor

    def sequences(self, spans):
        """`spans` gives the (start, stop) of each sequence's queries."""
        counts = torch.tensor([0] + [stop - start for start, stop in spans])
        lengths = torch.tensor([stop for _, stop in spans], dtype=torch.int32)
        return attention.Sequences(counts.cumsum(0).int(), lengths, self.block_table[: len(spans)])

    def run(self, spans, **options):
        query = torch.cat([q[a:b] for q, (a, b) in zip(self.queries, spans, strict=False)])
        out = query.new_full((*query.shape[:2], self.values[0].shape[2]), float("nan"))
        attention.paged_attention(out, query, self.cache, self.sequences(spans), **options)
        return out

    def expected(self, spans, **options):
        sequences = zip(self.queries, self.keys, self.values, spans, strict=False)
        return torch.cat([reference(q, k, v, **options)[a:b] for q, k, v, (a, b) in sequences])


def scattered_slots(lengths, block_size):
    width = ceil_div(max(lengths), block_size)
    table = torch.randperm(len(lengths) * width).view(-1, width).int()
    slots = (table[..., None] * block_size + torch.arange(block_size)).flatten(1)
    return table, torch.cat([row[:length] for row, length in zip(slots, lengths, strict=True)])


def make_batch(
    lengths,
    heads=4,
    cache_heads=2,
    size=64,
    value_size=None,
    block_size=16,
    dtype=None,
    latent=False,
    cache_dtype=None,
):
    dtype, value_size = dtype or torch.float32, value_size or size
    queries, keys, values = (
        [torch.randn(length, *shape).to(dtype) for length in lengths]
        for shape in [(heads, size), (cache_heads, size), (cache_heads, value_size)]
    )
    table, slots = scattered_slots(lengths, block_size)
    if latent:
        values = [key[..., :value_size] for key in keys]
    shape = (table.numel(), cache_heads, block_size, size if latent else size + value_size)
    cache = torch.full(shape, float("nan")).to(cache_dtype or dtype)
    attention.write_cache(cache, torch.cat(keys), None if latent else torch.cat(values), slots)
    keys, values = ([x.to(cache.dtype) for x in each] for each in (keys, values))
    return Batch(queries, keys, values, cache, table)


def reference(query, key, value, scale, window=None, soft_cap=None, alibi_slopes=None, sinks=None):
    length, heads, _ = query.shape
    key, value = (x.double().repeat_interleave(heads // x.shape[1], 1) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.double(), key) * scale
    if soft_cap:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    distance = torch.arange(length)[:, None] - torch.arange(length)
    if alibi_slopes is not None:
        scores -= alibi_slopes[:, None, None] * distance
    scores.masked_fill_((distance < 0) | (distance >= (window or length)), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(heads, length, 1)], 2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2)[..., :length], value)
