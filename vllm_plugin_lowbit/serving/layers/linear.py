"""vLLM's linear layers on packed weights."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.model_executor.layers.linear import LinearMethodBase

from vllm_plugin_lowbit.formats.rounding import is_ordinary
from vllm_plugin_lowbit.kernels.dense import fused_linear
from vllm_plugin_lowbit.serving.gpu.plain import plain_integers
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

    def create_weights(self, layer: Any, *sizes: object, **attributes: object) -> None:
        self.cut = self.cut_type(layer, self.prefix, self._fused_names)
        # Routers and the like may get inputs of another dtype, which vLLM's kernels refuse.
        for_vllm = partial(plain_integers, dtype=layer.params_dtype)
        self.loader = MatrixLoader(
            self.settings,
            self.cut,
            layer.params_dtype,
            for_vllm if is_ordinary(self.prefix) else None,
        )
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
        self._join_if_complete()  # Joining copies, so the parts of many layers must not wait.

    def _join_if_complete(self) -> None:
        if self.loader.is_complete and not (self.weights or self.stock):
            if plain := self.loader.plain_parts():
                from vllm_plugin_lowbit.serving.gpu.linear import hand_over_linear

                self.stock = hand_over_linear(list(plain.values()), self.settings.device)
            if not self.stock:
                self.weights = self.loader.take_joined()
            self.loader.forget()

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        self.loader.finish()
        self._join_if_complete()
        self.commit(self.weights, self.loader.dtype)

    def apply(
        self, layer: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        parts: Sequence[Any] = self.weights or self.stock
        if x.shape[-1] < parts[0].in_features:
            # A rank's share of an act-order weight reads inputs from every rank.
            x = tensor_model_parallel_all_gather(x.contiguous())
        if self.weights:
            return fused_linear(x, self.weights, bias, self.settings.options.activations)
        out = torch.cat([part(x) for part in parts], -1) if len(parts) > 1 else parts[0](x)
        return out if bias is None else out.add_(bias)
