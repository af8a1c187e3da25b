"""Which matrices each kind of layer needs, and which share of each belongs to this rank."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, QKVParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from vllm_plugin_lowbit.formats import StoredMatrix
from vllm_plugin_lowbit.formats.precision import Precision, precision_of
from vllm_plugin_lowbit.weight import QuantizedWeight, unpacked

Part = TypeVar("Part")
ShardId = str | int | None  # vLLM's name for one of the matrices that a linear layer fuses.
DOWN = "w2"
KEYS, VALUES = "keys", "values"
SMALLEST_GROUP = 16  # Of columns that share a scale, for the kernels.


class Projection(NamedTuple):
    expert: int
    shard: str


class Share(NamedTuple):
    """The `rank`th run of `size` out of `total` rows or columns."""

    total: int
    size: int
    rank: int

    @property
    def bounds(self) -> tuple[int, int]:
        start = self.rank * self.size if self.size < self.total else 0
        return start, start + self.size


class Cut(ABC, Generic[Part]):
    """A part is one of a layer's matrices, such as k of q, k and v. A file may fuse several."""

    is_vocabulary: ClassVar[bool] = False
    is_head = False
    layer: str
    parts: Sequence[Part]

    @abstractmethod
    def stored(self, parts: tuple[Part, ...]) -> StoredMatrix:
        """The name and the whole shape of the matrix that holds `parts`."""

    @abstractmethod
    def shares(
        self, parts: tuple[Part, ...], whole: QuantizedWeight
    ) -> dict[Part, QuantizedWeight]:
        """This rank's share of each part that can be cut now that this matrix is there."""

    def findings(self) -> Any:
        """What `shares` has learnt that its layer still needs, for JSON."""
        return None

    def recall(self, findings: Any) -> None:
        """Where the matrices come packed from a cache, so that `shares` is never called."""
        return None


class LinearCut(Cut[ShardId]):
    def __init__(self, layer: LinearBase, name: str, fused: Mapping[str, Sequence[str]]) -> None:
        self.layer, self._fused = name, fused
        self._rows = _row_shares(layer)
        self.parts = list(self._rows)
        inputs = getattr(layer, "input_size_per_partition", layer.input_size)
        self._columns = Share(layer.input_size, inputs, layer.tp_rank)

    def stored(self, parts: tuple[ShardId, ...]) -> StoredMatrix:
        parent, dot, name = self.layer.rpartition(".")
        names = self._fused.get(name, ())
        if len(parts) == 1 and len(names) == len(self.parts):
            name = names[self.parts.index(parts[0])]
        rows = sum(self._rows[part].total for part in parts)
        return StoredMatrix(parent + dot + name, rows, self._columns.total)

    def shares(
        self, parts: tuple[ShardId, ...], whole: QuantizedWeight
    ) -> dict[ShardId, QuantizedWeight]:
        if self.layer.endswith("kv_b_proj"):
            # Latent attention reads it back through an identity, which a static scale would round.
            whole = replace(whole, input_scale=None)
        shares, first = {}, 0
        for part in parts:
            start, stop = self._rows[part].bounds
            rows = whole.slice_rows(first + start, first + stop)
            shares[part] = rows.slice_columns(*self._columns.bounds)
            first += self._rows[part].total
        return shares


def _row_shares(layer: LinearBase) -> dict[ShardId, Share]:
    sizes, rank = vars(layer)["output_partition_sizes"], layer.tp_rank
    shard_ids = getattr(layer, "shard_ids", None)
    if shard_ids is None:
        return {None: Share(layer.output_size, sum(sizes), rank)}
    if len(shard_ids) != len(sizes):
        raise NotImplementedError(f"lowbit cannot load {layer.prefix}, whose output is padded.")
    if isinstance(layer, QKVParallelLinear):
        shared_rank = rank // layer.num_kv_head_replicas
        return {
            "q": Share(layer.total_num_heads * layer.head_size, sizes[0], rank),
            "k": Share(layer.total_num_kv_heads * layer.head_size, sizes[1], shared_rank),
            "v": Share(layer.total_num_kv_heads * layer.v_head_size, sizes[2], shared_rank),
        }
    fused = zip(shard_ids, vars(layer)["output_sizes"], sizes, strict=True)
    return {shard: Share(total, size, rank) for shard, total, size in fused}


class ExpertCut(Cut[Projection]):
    """An expert is cut once all its projections are there, since `down` decides the order."""

    def __init__(self, layer: RoutedExperts, hidden: int, inner: int) -> None:
        moe, place_of = layer.moe_config, layer.expert_map_manager.map_global_to_local
        self.layer, self.hidden = layer.layer_name, hidden
        self.inner = Share(inner * moe.tp_size, inner, moe.tp_rank)
        names = {
            "w1": layer.ckpt_gate_proj_name,
            "w3": layer.ckpt_up_proj_name,
            DOWN: layer.ckpt_down_proj_name,
        }
        self.names = {shard: name for shard, name in names.items() if name is not None}
        self.experts = {expert for expert in range(moe.num_experts) if place_of(expert) >= 0}
        self.parts = [part for expert in sorted(self.experts) for part in self.parts_of(expert)]
        self.halved: set[Projection] = set()  # Those that vLLM took from a fused gate and up.
        self._has_bias = moe.has_bias
        self.act_order_rows: dict[int, torch.Tensor] = {}  # For cutting biases.
        self._waiting: dict[Projection, QuantizedWeight] = {}

    def parts_of(self, expert: int) -> list[Projection]:
        return [Projection(expert, shard) for shard in self.names]

    def stored(self, parts: tuple[Projection, ...]) -> StoredMatrix:
        ((expert, shard),) = parts
        shape = (self.hidden, self.inner.total)
        name = f"{self.layer}.{expert}.{self.names[shard]}"
        return StoredMatrix(name, *(shape if shard == DOWN else reversed(shape)))

    def shares(
        self, parts: tuple[Projection, ...], whole: QuantizedWeight
    ) -> dict[Projection, QuantizedWeight]:
        (part,) = parts
        if part in self.halved and any(whole.out_features % grid.rows for grid in whole.grids):
            raise self.stored(parts).error(
                "weight",
                "is stored fused, with a block that spans the gate and up projections",
                "Use a checkpoint that stores each projection on its own.",
            )
        self._waiting[part] = whole
        siblings = self.parts_of(part.expert)
        if any(each not in self._waiting for each in siblings):
            return {}
        *inner, down = map(self._waiting.pop, siblings)
        start, stop = self.inner.bounds
        if down.permutation is None:
            cut = [each.slice_rows(start, stop) for each in inner]
        else:  # In the sorted order of `down`, nothing needs gathering, here or across ranks.
            rows = down.permutation[start:stop]
            if self._has_bias:
                self.act_order_rows[part.expert] = rows
            cut = [each.take_rows(rows) for each in inner]
        cut.append(replace(down, permutation=None).slice_columns(start, stop))
        return dict(zip(siblings, cut, strict=True))

    def findings(self) -> Any:
        return [(expert, rows.tolist()) for expert, rows in self.act_order_rows.items()]

    def recall(self, findings: Any) -> None:
        self.act_order_rows = {expert: torch.tensor(rows) for expert, rows in findings}


class VocabularyCut(Cut[None]):
    is_vocabulary = True
    parts = (None,)
    precision = Precision()  # Of the stored values, for comparing an adapter's copy with them.

    def __init__(self, layer: VocabParallelEmbedding, name: str) -> None:
        self.layer = name or ("lm_head" if isinstance(layer, ParallelLMHead) else "embed_tokens")
        self._shape = layer.org_vocab_size, layer.embedding_dim
        self.is_head = isinstance(layer, ParallelLMHead)
        indices = layer.shard_indices
        self.rows = range(indices.org_vocab_start_index, indices.org_vocab_end_index)

    def stored(self, parts: tuple[None, ...]) -> StoredMatrix:
        return StoredMatrix(self.layer, *self._shape)

    def shares(
        self, parts: tuple[None, ...], whole: QuantizedWeight
    ) -> dict[None, QuantizedWeight]:
        self.precision = precision_of(whole)
        return {None: whole.slice_rows(self.rows.start, self.rows.stop)} if self.rows else {}

    def findings(self) -> Any:
        return self.precision

    def recall(self, findings: Any) -> None:
        self.precision = Precision(*findings)


class Half(NamedTuple):
    head: int
    name: str


class HeadCut(Cut[Half]):
    """Cuts latent attention's `kv_b_proj` into the keys and the values of this rank's heads."""

    parts: tuple[Half, ...]
    # As llama.cpp stores it: all the keys, each head's turned, and the values.
    is_in_halves = False
    keys_are_turned = False

    def __init__(self, layer: Any, key_size: int, value_size: int) -> None:
        self.layer, self._latent = layer.prefix, layer.input_size
        self._sizes = {KEYS: key_size, VALUES: value_size}
        self._heads = layer.output_size // (key_size + value_size)
        own = layer.output_size_per_partition // (key_size + value_size)
        heads = range(layer.tp_rank * own, (layer.tp_rank + 1) * own)
        self.parts = tuple(Half(head, name) for head in heads for name in self._sizes)

    def parts_of(self, name: str) -> tuple[Half, ...]:
        return tuple(part for part in self.parts if part.name == name)

    def stored(self, parts: tuple[Half, ...]) -> StoredMatrix:
        rows, columns = self._shape_of_head(parts[0].name)
        return StoredMatrix(self.layer, self._heads * rows, columns)

    def _shape_of_head(self, name: str) -> tuple[int, int]:
        if not self.is_in_halves:
            return sum(self._sizes.values()), self._latent
        size = self._sizes[name]
        return (self._latent, size) if name == KEYS else (size, self._latent)

    def shares(
        self, parts: tuple[Half, ...], whole: QuantizedWeight
    ) -> dict[Half, QuantizedWeight]:
        rows, _ = self._shape_of_head(parts[0].name)
        heads = {each: whole.slice_rows(each.head * rows, (each.head + 1) * rows) for each in parts}
        if self.is_in_halves:
            self.keys_are_turned = True
            return heads
        # Decoding multiplies by the turned keys, which is faster if they are packed so.
        is_blocked = all(grid.rows >= SMALLEST_GROUP for grid in whole.all_grids)
        self.keys_are_turned = is_blocked and whole.permutation is None
        return {part: self._half_of(head, part.name) for part, head in heads.items()}

    def findings(self) -> Any:
        return self.keys_are_turned

    def recall(self, findings: Any) -> None:
        self.keys_are_turned = findings

    def _half_of(self, head: QuantizedWeight, name: str) -> QuantizedWeight:
        if name == VALUES:
            return head.slice_rows(self._sizes[KEYS], head.out_features)
        keys = head.slice_rows(0, self._sizes[KEYS])
        return unpacked(keys).transposed() if self.keys_are_turned else keys
