"""vLLM's linear layers on packed weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.model_executor.layers.linear import LinearMethodBase

from vllm_plugin_lowbit.kernels.dense import fused_linear
from vllm_plugin_lowbit.kernels.packed import PackedWeight, join
from vllm_plugin_lowbit.serving.layers.base import PackedMethod
from vllm_plugin_lowbit.serving.loading.cuts import LinearCut, ShardId
from vllm_plugin_lowbit.serving.loading.matrix_loader import LoadSettings, MatrixLoader
from vllm_plugin_lowbit.serving.loading.placeholder import Placeholder


class LowbitLinearMethod(PackedMethod, LinearMethodBase):
    cut_type = LinearCut

    def __init__(
        self, settings: LoadSettings, prefix: str, fused_names: Mapping[str, Sequence[str]]
    ) -> None:
        self.settings, self.prefix, self._fused_names = settings, prefix, fused_names
        self.weights: list[PackedWeight] = []

    def create_weights(self, layer: Any, *sizes: object, **attributes: object) -> None:
        self.cut = self.cut_type(layer, self.prefix, self._fused_names)
        self.loader = MatrixLoader(self.settings, self.cut, layer.params_dtype)
        self.add_placeholders(layer, self._receive)

    def _receive(
        self,
        suffix: str,
        placeholder: Placeholder,
        tensor: torch.Tensor,
        shard: ShardId | tuple[ShardId, ...] = None,
    ) -> None:
        if shard is None:
            shard = tuple(self.cut.parts)  # The file holds the parts fused.
        parts = shard if isinstance(shard, tuple) else (shard,)
        if placeholder.may_be_scrambled(tensor):
            raise self.cut.stored(parts).error(
                suffix,
                "is rearranged by vLLM's code for this model, which does not know its layout",
                "Use the original checkpoint, which lowbit can round on load.",
            )
        self.loader.receive(parts, suffix, tensor)

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        if not self.weights:
            self.loader.finish()
            self.weights = join(list(self.loader.take().values()))
            self.commit(self.weights)

    def apply(
        self, layer: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        if x.shape[-1] < self.weights[0].in_features:
            # A rank's share of an act-order weight reads inputs from every rank.
            x = tensor_model_parallel_all_gather(x.contiguous())
        return fused_linear(x, self.weights, bias, self.settings.options.activations)
