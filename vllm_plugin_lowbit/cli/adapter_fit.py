"""Checks an adapter against a model's layers, before anything is written."""

from collections.abc import Iterator

import torch
from torch.nn import Module
from transformers.pytorch_utils import Conv1D

from vllm_plugin_lowbit.checkpoint.factors import Adapter, no_place_for, plain_name
from vllm_plugin_lowbit.checkpoint.kinds import Contents
from vllm_plugin_lowbit.hf.matching import Expert, Matcher
from vllm_plugin_lowbit.weight import QuantizedWeight


def check_adapter(contents: Contents, adapter: Adapter) -> bool:
    """Returns whether the model's head is tied. It reads the whole model, which is then checked."""
    fit = _Fit(contents._replace(tensors=dict(contents.tensors)), adapter)
    fit.run()
    adapter.check_tying(fit.is_tied)
    return fit.is_tied


class _Fit(Matcher):
    is_tied = False

    def __init__(self, contents: Contents, adapter: Adapter) -> None:
        super().__init__(contents, torch.float32)
        self._adapter = adapter
        shapes = {
            plain_name(name): weight.shape[:: -1 if isinstance(layer, Conv1D) else 1]
            for name, layer in self.model.named_modules()
            if isinstance(weight := getattr(layer, "weight", None), torch.Tensor)
        }
        for layer, factors in adapter.factors.items():
            if layer not in shapes:
                raise no_place_for(layer)
            factors.check_fit(layer, shapes[layer])

    def take_weight(self, name: str, layer: Module, weight: QuantizedWeight) -> None:
        for own in (name, *(tied for tied, source in self._sources.items() if source == name)):
            self._adapter.check_copy(plain_name(own), weight)

    def take_tied(self, name: str, layer: Module, source: str) -> None:
        self.is_tied = True

    def take_tensor(self, name: str, layer: Module, suffix: str, values: torch.Tensor) -> None:
        """It has been checked."""

    def take_experts(
        self, name: str, layer: Module, experts: Iterator[Expert], biases: torch.Tensor | None
    ) -> None:
        for _ in experts:
            self._pages.release()
