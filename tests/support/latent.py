"""A layer of latent attention with a paged batch, and that attention in float64."""

from dataclasses import dataclass

import torch

from tests.support.attention import Batch, make_batch
from tests.support.weights import integers
from vllm_plugin_lowbit import kernels
from vllm_plugin_lowbit.kernels import latent


def reference(query, latents, keys, values, scale, window=None, chosen=None):
    """Of a sequence's last tokens. `keys` and `values` are [tokens or 1, heads, size, rank]."""
    latents, rank = latents.double(), values.shape[-1]
    own, rotated = query.double().split([keys.shape[2], latents.shape[1] - rank], dim=2)
    absorbed = torch.cat([torch.einsum("thk,thkr->thr", own, keys), rotated], dim=2)
    positions = torch.arange(len(latents))
    distance = positions[len(latents) - len(query) :, None] - positions
    counts = ((distance >= 0) & (distance < (window or len(latents)))).double()
    for token, row in enumerate(() if chosen is None else chosen):
        row = row[: int(counts[token].sum())].long()
        assert (row >= 0).all()
        assert counts[token, row].all()
        counts[token] = row.bincount(minlength=len(latents))
    weights = (absorbed @ latents.T * scale + counts.log()[:, None]).softmax(2)
    return torch.einsum("thr,thvr->thv", weights @ latents[:, :rank], values)


def best_keys(query, weights, keys, count):
    """Of a sequence's last tokens, as `choose_keys` gives them."""
    scores = torch.einsum("th,thk->tk", weights.double(), (query.double() @ keys.double().T).relu())
    chosen = torch.full((len(query), count), -1.0)
    for token, row in enumerate(scores.float()):  # Rounded, so that equal keys tie.
        visible = row[: len(keys) - len(query) + token + 1]
        best = visible.sort(descending=True, stable=True).indices[:count]
        chosen[token, : len(best)] = best.sort().values
    return chosen


@dataclass
class Layer:
    batch: Batch
    queries: list
    heads: latent.LatentHeads
    keys: torch.Tensor  # [heads, size, latent size]
    values: torch.Tensor

    def query(self, spans):
        return torch.cat([q[a:b] for q, (a, b) in zip(self.queries, spans, strict=False)])

    def run(self, spans, expanded=None, **options):
        ranges = expanded and torch.tensor([expanded] * len(spans), dtype=torch.int32)
        operands = self.query(spans), self.batch.cache, self.batch.sequences(spans), self.heads
        return latent.latent_attention(*operands, scale=self.scale, expanded=ranges, **options)

    def expected(self, spans, window=None, chosen=None):
        results, first = [], 0
        for query, latents, (a, b) in zip(self.queries, self.batch.keys, spans, strict=False):
            matrices = self.keys[None], self.values[None]
            own = None if chosen is None else chosen[first : (first := first + b - a)]
            results.append(
                reference(query[a:b], latents[:b, 0], *matrices, self.scale, window, own)
            )
        return torch.cat(results)

    @property
    def scale(self):
        return 1 / float(self.keys[0].norm())


def make_layer(lengths, heads=3, sizes=(24, 8, 20, 72), scheme=integers, turned=False, **types):
    """`sizes` are those of a key, its rotated part, a value and a latent."""
    key, rotated, value, rank = sizes
    batch = make_batch(lengths, 1, 1, rank + rotated, rank, latent=True, **types)
    dtype = batch.queries[0].dtype
    queries = [torch.randn(length, heads, key + rotated).to(dtype) for length in lengths]
    shapes = (rank, key) if turned else (key, rank), (value, rank)
    weights = [[scheme(*shape) for _ in range(heads)] for shape in shapes]
    keys, values = (torch.stack([w.dequantize(torch.float64) for w in half]) for half in weights)
    stacks = (kernels.stack(list(map(kernels.pack, half))) for half in weights)
    return Layer(
        batch, queries, latent.LatentHeads(*stacks, turned), keys.mT if turned else keys, values
    )
