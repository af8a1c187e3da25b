"""Checks an adapter against a model's layers, before anything is written."""

from collections.abc import Iterator

import torch
from torch.nn import Module
from transformers.pytorch_utils import Conv1D

from vllm_plugin_lowbit.checkpoint.adapters.checks import (
    Adapter,
    StoredFactors,
    check_fit,
    no_place_for,
)
from vllm_plugin_lowbit.checkpoint.adapters.factors import plain_name
from vllm_plugin_lowbit.checkpoint.kinds import Contents
from vllm_plugin_lowbit.formats import CheckpointError
from vllm_plugin_lowbit.formats.precision import precision_of
from vllm_plugin_lowbit.hf.matching import Expert, Matcher
from vllm_plugin_lowbit.weight import QuantizedWeight


def check_adapter(contents: Contents, adapter: Adapter) -> bool:
    """Returns whether the model's head is tied. It reads only the embedding and the head.

    A matrix that the adapter holds whole is read too, and becomes factors for the difference.
    """
    ends = _Ends(contents._replace(tensors=dict(contents.tensors)), adapter)
    ends.check_whole_tensors()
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
        is_whole = f"{plain_name(name)}.weight" in self._adapter.whole
        return is_shared or is_whole or plain_name(name) in self._adapter.copies

    def check_whole_tensors(self) -> None:
        whole, tensors = self._adapter.whole, self.model.state_dict(keep_vars=True)
        shapes = {plain_name(name): list(tensor.shape) for name, tensor in tensors.items()}
        for name, tensor in whole.items():
            if name not in shapes or ".experts." in name:
                raise no_place_for(name)
            if list(tensor.shape) != shapes[name] or not tensor.isfinite().all():
                raise CheckpointError(
                    f"The adapter's {name} must be finite and of shape {shapes[name]}, and has "
                    f"the shape {list(tensor.shape)}. A merge cannot add tokens."
                )
        for pair in self._sources.items() if self._adapter.config.ensure_weight_tying else ():
            names = [f"{plain_name(name)}.weight" for name in pair]
            for saved in whole.keys() & names:
                whole |= dict.fromkeys(names, whole[saved]) | whole

    def _replace(self, name: str, layer: Module, weight: QuantizedWeight) -> None:
        if (whole := self._adapter.whole.pop(f"{plain_name(name)}.weight", None)) is not None:
            change = (whole.T if isinstance(layer, Conv1D) else whole) - weight.dequantize()
            factors = StoredFactors(torch.eye(weight.in_features), change, 1, is_embedding=False)
            self._adapter.layers[plain_name(name)] = factors

    def take_weight(self, name: str, layer: Module, weight: QuantizedWeight) -> None:
        tied = [target for target, source in self._sources.items() if source == name]
        for replaced in (name, *tied):
            self._replace(replaced, layer, weight)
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
        if suffix == "weight" and values.dim() == 2:  # A router.
            self._replace(name, layer, QuantizedWeight(values))

    def take_experts(
        self, name: str, layer: Module, experts: Iterator[Expert], biases: torch.Tensor | None
    ) -> None:
        """None are read."""
