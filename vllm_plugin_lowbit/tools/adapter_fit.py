"""Checks an adapter against a model's layers, before anything is written."""

from collections.abc import Iterator

import torch
from torch.nn import Module
from transformers.pytorch_utils import Conv1D

from vllm_plugin_lowbit.checkpoint.adapters.checks import Adapter, check_fit, no_place_for
from vllm_plugin_lowbit.checkpoint.adapters.factors import plain_name
from vllm_plugin_lowbit.checkpoint.kinds import Contents
from vllm_plugin_lowbit.formats.precision import precision_of
from vllm_plugin_lowbit.hf.matching import Expert, Matcher
from vllm_plugin_lowbit.weight import QuantizedWeight


def check_adapter(contents: Contents, adapter: Adapter) -> bool:
    """Returns whether the model's head is tied. It reads only the embedding and the head."""
    ends = _Ends(contents._replace(tensors=dict(contents.tensors)), adapter)
    shapes = {
        plain_name(name): weight.shape[:: -1 if isinstance(layer, Conv1D) else 1]
        for name, layer in ends.model.named_modules()
        if isinstance(weight := getattr(layer, "weight", None), torch.Tensor) and weight.dim() == 2
    }
    for layer, stored in adapter.layers.items():
        if layer not in shapes:
            raise no_place_for(layer)
        outputs, inputs = shapes[layer]
        check_fit(layer, stored.scaled(), inputs, [outputs])
    ends.match(ends.is_wanted)
    adapter.check_tying(ends.is_tied)
    return ends.is_tied


class _Ends(Matcher):
    is_tied = False

    def __init__(self, contents: Contents, adapter: Adapter) -> None:
        super().__init__(contents, torch.float32)
        self._adapter = adapter

    def is_wanted(self, name: str) -> bool:
        is_shared = name in self._sources or name in self._sources.values()
        return is_shared or plain_name(name) in self._adapter.copies

    def take_weight(self, name: str, layer: Module, weight: QuantizedWeight) -> None:
        tied = [target for target, source in self._sources.items() if source == name]
        for copied in self._adapter.copies.keys() & map(plain_name, [name, *tied]):
            self._adapter.check_copy(
                copied,
                [weight.out_features, weight.in_features],
                precision_of(weight),
                lambda start, stop: weight.slice_rows(start, stop).dequantize(),
                range(weight.out_features),
            )

    def take_tied(self, name: str, layer: Module, source: str) -> None:
        self.is_tied = True

    def take_tensor(self, name: str, layer: Module, suffix: str, values: torch.Tensor) -> None:
        """It has been checked."""

    def take_experts(
        self, name: str, layer: Module, experts: Iterator[Expert], biases: torch.Tensor | None
    ) -> None:
        """None are read."""
