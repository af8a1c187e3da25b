"""Which part of a stored matrix belongs to this rank."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from vllm.model_executor.layers.linear import QKVParallelLinear

from vllm_plugin_lowbit.weight import QuantizedWeight

ShardId = str | int | None


@dataclass(frozen=True)
class Share:
    """The `index`th run of `size` out of `total` rows or columns."""

    total: int
    size: int
    index: int

    @property
    def bounds(self) -> tuple[int, int]:
        start = self.index * self.size if self.size < self.total else 0
        return start, start + self.size


@dataclass(frozen=True)
class Part:
    """One of the matrices that a layer fuses, such as k in q, k and v."""

    rows: Share
    columns: Share

    def cut(self, whole: QuantizedWeight) -> QuantizedWeight:
        return whole.slice_rows(*self.rows.bounds).slice_columns(*self.columns.bounds)


def inner_rows(down: QuantizedWeight, share: Share) -> slice | torch.Tensor:
    """This rank's share of an expert's inner dimension.

    Computing it in the sorted order of `down` needs no gather, here or across ranks.
    """
    rows = slice(*share.bounds)
    return rows if down.permutation is None else down.permutation[rows]


def cut_expert(projections: Sequence[QuantizedWeight], share: Share) -> list[QuantizedWeight]:
    """The last projection is `down`."""
    *inner, down = projections
    rows = inner_rows(down, share)
    cut = [
        part.slice_rows(*share.bounds) if isinstance(rows, slice) else part.take_rows(rows)
        for part in inner
    ]
    return [*cut, replace(down, permutation=None).slice_columns(*share.bounds)]


def parts_of(layer: torch.nn.Module, rows: list[int], columns: int) -> dict[ShardId, Part]:
    """A linear layer's parts by vLLM's shard id, given the sizes that it wants on this rank."""
    linear = vars(layer)
    rank = linear["tp_rank"]
    shard_ids = getattr(layer, "shard_ids", None)
    shares: dict[ShardId, Share]
    if shard_ids is None:
        shares = {None: Share(linear["output_size"], sum(rows), rank)}
    elif len(shard_ids) != len(rows):
        raise NotImplementedError(f"lowbit cannot load {linear['prefix']}, whose output is padded.")
    elif isinstance(layer, QKVParallelLinear):
        shared_rank = rank // layer.num_kv_head_replicas
        shares = {
            "q": Share(layer.total_num_heads * layer.head_size, rows[0], rank),
            "k": Share(layer.total_num_kv_heads * layer.head_size, rows[1], shared_rank),
            "v": Share(layer.total_num_kv_heads * layer.v_head_size, rows[2], shared_rank),
        }
    else:
        sizes = zip(shard_ids, linear["output_sizes"], rows, strict=True)
        shares = {shard: Share(total, size, rank) for shard, total, size in sizes}
    inputs = Share(linear["input_size"], columns, rank)
    return {shard: Part(share, inputs) for shard, share in shares.items()}
