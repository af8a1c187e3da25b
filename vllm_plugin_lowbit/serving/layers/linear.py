"""vLLM's linear layers on packed weights."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.model_executor.layers.linear import LinearMethodBase

from vllm_plugin_lowbit import kernels
from vllm_plugin_lowbit.formats import StoredMatrix
from vllm_plugin_lowbit.formats.incoming import IncomingMatrix
from vllm_plugin_lowbit.kernels.dense import fused_linear
from vllm_plugin_lowbit.kernels.packed import join
from vllm_plugin_lowbit.serving.loading.matrix_loader import WeightSource
from vllm_plugin_lowbit.serving.loading.placeholder import Placeholder, stored_name
from vllm_plugin_lowbit.serving.loading.sharding import ShardId, parts_of
from vllm_plugin_lowbit.weight import QuantizedWeight

Shards = tuple[ShardId, ...]


class LowbitLinearMethod(LinearMethodBase):
    """Reads, cuts and packs each part of a layer as its tensors arrive."""

    requires_device_loading = False

    def __init__(
        self, source: WeightSource, prefix: str, fused_names: Mapping[str, Sequence[str]]
    ) -> None:
        self.source = source
        self.weights: list[kernels.PackedWeight] = []
        self._prefix = prefix
        self._fused_names = fused_names
        self._incoming: dict[Shards, IncomingMatrix] = {}
        self._packed: dict[ShardId, kernels.PackedWeight] = {}

    def create_weights(
        self,
        layer: torch.nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        self._dtype = params_dtype
        self._parts = parts_of(layer, output_partition_sizes, input_size_per_partition)
        self.source.add_placeholders(layer, params_dtype, self._receive)

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        if not self.weights:
            self.finish_reading()
            self.weights = join([self._packed.pop(shard) for shard in self._parts])
            self.source.commit(self.weights, self._dtype)

    def finish_reading(self) -> None:
        for incoming in self._incoming.values():
            incoming.finish()
        for shard in [shard for shard in self._parts if shard not in self._packed]:
            if self.source.is_dummy:
                self._pack((shard,), self.source.dummy(self._matrix((shard,))))
            else:
                self._incoming_for((shard,)).finish()

    def apply(
        self, layer: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        if x.shape[-1] < self.weights[0].in_features:
            # A rank's share of an act-order weight reads inputs from every rank.
            x = tensor_model_parallel_all_gather(x.contiguous())
        return fused_linear(x, self.weights, bias, self.source.options.activations)

    def _receive(
        self,
        suffix: str,
        placeholder: Placeholder,
        tensor: torch.Tensor,
        shard: ShardId | Shards = None,
    ) -> None:
        if shard is None:
            shard = tuple(self._parts)  # The file holds the parts fused.
        shards = shard if isinstance(shard, tuple) else (shard,)
        if placeholder.may_be_scrambled(tensor):
            raise self._matrix(shards).error(
                suffix,
                "is rearranged by vLLM's code for this model, which does not know its layout",
                "Use the original checkpoint, which lowbit can round on load.",
            )
        self._incoming_for(shards).add(suffix, tensor, stored_name(tensor))

    def _incoming_for(self, shards: Shards) -> IncomingMatrix:
        if shards not in self._incoming:
            deliver = partial(self._pack, shards)
            self._incoming[shards] = self.source.expect(self._matrix(shards), deliver)
        return self._incoming[shards]

    def _matrix(self, shards: Shards) -> StoredMatrix:
        parent, dot, name = self._prefix.rpartition(".")
        names = self._fused_names.get(name, ())
        if len(shards) == 1 and len(names) == len(self._parts):
            name = names[list(self._parts).index(shards[0])]
        parts = [self._parts[shard] for shard in shards]
        rows = sum(part.rows.total for part in parts)
        return StoredMatrix(parent + dot + name, rows, parts[0].columns.total)

    def _pack(self, shards: Shards, stored: QuantizedWeight) -> None:
        stored = self.source.rounded(stored, self._prefix)
        if self._prefix.endswith("kv_b_proj"):
            # Latent attention reads it back through an identity, which a static scale would round.
            stored = replace(stored, input_scale=None)
        start = 0
        for shard in shards:
            part = self._parts[shard]
            whole = stored.slice_rows(start, start + part.rows.total)
            self._packed[shard] = self.source.pack(part.cut(whole), self._dtype)
            start += part.rows.total
