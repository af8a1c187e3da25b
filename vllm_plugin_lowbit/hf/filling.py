"""Gives a transformers model without parameters its tensors, and packs the quantized ones."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module
from transformers.pytorch_utils import Conv1D

from vllm_plugin_lowbit import kernels
from vllm_plugin_lowbit.checkpoint.kinds import Contents
from vllm_plugin_lowbit.formats.rounding import is_in_tower, rounded
from vllm_plugin_lowbit.hf.experts import PackedExpertsLayer, shapes_of
from vllm_plugin_lowbit.hf.layers import PackedEmbedding, PackedLinear
from vllm_plugin_lowbit.hf.matching import Expert, Matcher
from vllm_plugin_lowbit.options import Activations, Weights
from vllm_plugin_lowbit.weight import QuantizedWeight


class Filler(Matcher):
    def __init__(
        self,
        contents: Contents,
        dtype: torch.dtype,
        device: torch.device,
        activations: Activations,
        weights: Weights,
        packs_floats: bool,
    ) -> None:
        super().__init__(contents, dtype)
        self._device, self._activations = device, activations
        self._weights, self._packs_floats = weights, packs_floats

    def rounding_of(self, name: str, layer: Module, asked: Weights) -> Weights:
        is_spared = self._device.type != "cpu" and is_in_tower(name)
        return "keep" if is_spared else super().rounding_of(name, layer, asked)

    def wants_as_weight(self, name: str, layer: Module) -> bool:
        if self.rounding_of(name, layer, self._weights) != "keep":
            return True
        return self._packs_floats and (
            _only_multiplies(layer) or PackedEmbedding.can_replace(layer)
        )

    def run(self) -> None:
        super().run()
        self._freeze_routers()
        if next(self.model.parameters(), None) is None:  # The first OLMo's norms have no weights.
            # transformers and PEFT go by a parameter for a model's device and dtype.
            like = torch.empty(0, dtype=self.model.config.dtype, device=self._device)
            self.model.register_parameter("like", torch.nn.Parameter(like, requires_grad=False))

    def take_tensor(self, name: str, layer: Module, suffix: str, values: torch.Tensor) -> None:
        old = getattr(layer, suffix)
        values = self.in_model_dtype(name, layer, suffix, values).to(self._device)
        if isinstance(old, torch.nn.Parameter):
            values = torch.nn.Parameter(values, old.requires_grad)
        setattr(layer, suffix, values)

    def take_weight(self, name: str, layer: Any, weight: QuantizedWeight) -> None:
        dtype, device = layer.weight.dtype, self._device
        weight = rounded(weight, self.rounding_of(name, layer, self._weights))
        if _only_multiplies(layer):
            options: dict = {"device": device, "dtype": dtype, "activations": self._activations}
            self.model.set_submodule(name, PackedLinear(weight, layer.bias, **options))
        elif PackedEmbedding.can_replace(layer):
            self.model.set_submodule(
                name, PackedEmbedding(layer, kernels.pack(weight, device), dtype)
            )
        else:  # A router, say, which has code of its own and is small.
            layer.weight = torch.nn.Parameter(weight.dequantize().to(device, dtype))
        if name in self._sources.values():
            self._tied_weight = weight

    def take_tied(self, name: str, layer: Module, source: str) -> None:
        shared: Any = self.model.get_submodule(source)
        if not isinstance(shared, PackedEmbedding):
            layer.weight = shared.weight
            return
        self.take_weight(name, layer, self._tied_weight)
        self.model.get_submodule(name).data = shared.data
        self._untie()

    def take_experts(
        self, name: str, layer: Module, experts: Iterator[Expert], biases: torch.Tensor | None
    ) -> None:
        rounding = self.rounding_of(name, layer, self._weights)
        packed = [
            {
                role: kernels.pack(rounded(each, rounding), self._device)
                for role, each in expert.items()
            }
            for expert in experts
        ]
        stacks = {
            role: kernels.stack([each.pop(role) for each in packed]) for role in shapes_of(layer)
        }
        biases = None if biases is None else biases.to(self._device)
        self.model.set_submodule(name, PackedExpertsLayer(layer, stacks, self._activations, biases))

    def _freeze_routers(self) -> None:
        """Under "all-linear" PEFT would adapt their parameters, in a way that allows no dropout."""
        for block in self.model.modules():
            router = getattr(block, "gate", getattr(block, "router", None))
            is_packed = isinstance(getattr(block, "experts", None), PackedExpertsLayer)
            if is_packed and router is not None and not isinstance(router, torch.nn.Linear):
                for name, parameter in list(router.named_parameters(recurse=False)):
                    delattr(router, name)
                    router.register_buffer(name, parameter.data)


def _only_multiplies(layer: Module) -> bool:
    is_plain = type(layer).forward in (torch.nn.Linear.forward, Conv1D.forward)
    return is_plain or type(layer).__name__ == "FalconLinear"
