"""Gives a transformers model without parameters its tensors, and packs the quantized ones."""

import re
from typing import Any

import torch
from tqdm.auto import tqdm
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.utils.logging import is_progress_bar_enabled

from vllm_plugin_lowbit import kernels
from vllm_plugin_lowbit.formats import StoredMatrix
from vllm_plugin_lowbit.formats.stored import FLOAT_DTYPES
from vllm_plugin_lowbit.hf.checkpoint import Checkpoint
from vllm_plugin_lowbit.hf.embedding import PackedEmbedding
from vllm_plugin_lowbit.hf.experts import SPELLINGS, PackedExpertsLayer, can_pack, shapes_of
from vllm_plugin_lowbit.hf.linear import PackedLinear
from vllm_plugin_lowbit.hf.stored_layers import StoredLayers
from vllm_plugin_lowbit.kernels.dense import Activations
from vllm_plugin_lowbit.weight import QuantizedWeight


class Filler:
    def __init__(
        self,
        model: PreTrainedModel,
        checkpoint: Checkpoint,
        device: torch.device,
        activations: Activations,
    ) -> None:
        self._model = model
        self._device, self._activations = device, activations
        self._stored = StoredLayers(model, checkpoint)
        self._sources = {
            _owner(target): _owner(source)
            for target, source in model.all_tied_weights_keys.items()
            if target.endswith(".weight")
        }

    def fill(self) -> None:
        self._use_one_copy_of_tied_layers()
        layers = [(name, layer) for name, layer in self._model.named_modules() if _own(layer)]
        layers.sort(key=lambda each: each[0] in self._sources)
        hidden = not is_progress_bar_enabled()
        for name, layer in tqdm(layers, "Packing", unit=" layers", disable=hidden, delay=1):
            is_stacked = "down_proj" in self._stored.tensors[name]
            if hasattr(layer, "has_gate") and (can_pack(layer) or not is_stacked):
                self._pack_experts(name, layer)
            else:
                self._fill_layer(name, layer)
        self._stored.check_all_used()
        self._freeze_routers()

    def _use_one_copy_of_tied_layers(self) -> None:
        """A head that is stored with other values than its embedding is not tied."""
        for target, source in list(self._sources.items()):
            own, shared = (self._stored.of_matrix(name) for name in (target, source))
            if own and not shared:
                self._stored.tensors[source].update(own)
            elif own and not (
                own.keys() == shared.keys() and all(_equal(own[key], shared[key]) for key in own)
            ):
                del self._sources[target]
                self._untie()
                continue
            for suffix in own:
                del self._stored.tensors[target][suffix]

    def _untie(self) -> None:
        """Or transformers would tie them again whenever it is asked to."""
        for config in (self._model.config, self._model.config.get_text_config()):
            config.tie_word_embeddings = False
        self._model.all_tied_weights_keys = {}

    def _fill_layer(self, name: str, layer: Any) -> None:
        wanted = _own(layer)
        is_matrix = "weight" in wanted and layer.weight.dim() == 2
        for suffix in wanted.keys() - ({"weight"} if is_matrix else set()):
            self._fill_tensor(name, layer, suffix)
        if not is_matrix:
            return
        if name in self._sources:
            return self._tie(name, layer, self._model.get_submodule(self._sources[name]))
        stored = self._stored.of_matrix(name)
        if stored.keys() <= {"weight"} and all(t.dtype in FLOAT_DTYPES for t in stored.values()):
            return self._fill_tensor(name, layer, "weight")
        turn = -1 if isinstance(layer, Conv1D) else 1
        self._place(name, layer, self._stored.read(name, *layer.weight.shape[::turn]))

    def _place(self, name: str, layer: Any, weight: QuantizedWeight) -> None:
        dtype, device = layer.weight.dtype, self._device
        if _only_multiplies(layer):
            options: dict = {"device": device, "dtype": dtype, "activations": self._activations}
            self._model.set_submodule(name, PackedLinear(weight, layer.bias, **options))
        elif PackedEmbedding.can_replace(layer):
            self._model.set_submodule(
                name, PackedEmbedding(layer, kernels.pack(weight, device), dtype)
            )
        else:  # A router, say, which has code of its own and is small.
            layer.weight = torch.nn.Parameter(weight.dequantize().to(device, dtype))
        if name in self._sources.values():
            self._tied_weight = weight

    def _tie(self, name: str, layer: Any, source: Any) -> None:
        if not isinstance(source, PackedEmbedding):
            layer.weight = source.weight
            return
        self._place(name, layer, self._tied_weight)
        self._model.get_submodule(name).data = source.data
        self._untie()

    def _fill_tensor(self, name: str, layer: Any, suffix: str) -> None:
        matrix, old = StoredMatrix(name, 0, 0), getattr(layer, suffix)
        if (stored := self._stored.tensors[name].pop(suffix, None)) is None:
            ignored = self._model._keys_to_ignore_on_load_missing or ()
            if not old.is_meta and any(re.search(each, f"{name}.{suffix}") for each in ignored):
                return
            raise matrix.error(suffix, "is missing from the checkpoint")
        if (stored.shape, stored.dtype in FLOAT_DTYPES) != (old.shape, old.is_floating_point()):
            found, needed = (f"{each.dtype} {list(each.shape)}" for each in (stored, old))
            raise matrix.error(suffix, f"is {found}, but the model's config needs {needed}")
        precise = self._model._keep_in_fp32_modules_strict or ()
        dtype = torch.float32 if any(each in f"{name}.{suffix}" for each in precise) else old.dtype
        values = stored.to(self._device, dtype, copy=True)
        if isinstance(old, torch.nn.Parameter):
            values = torch.nn.Parameter(matrix.finite(suffix, values), old.requires_grad)
        setattr(layer, suffix, values)

    def _pack_experts(self, name: str, layer: Any) -> None:
        self._stored.unstack_experts(name)
        shapes = shapes_of(layer)
        experts = [
            {
                role: kernels.pack(weight, self._device)
                for role, weight in self._read_expert(f"{name}.{expert}", shapes).items()
            }
            for expert in range(len(layer.down_proj))
        ]
        stacks = {role: kernels.stack([each.pop(role) for each in experts]) for role in shapes}
        biases = None
        if layer.has_bias:
            rows = [
                self._stored.take_bias(f"{name}.{expert}.{role}_proj", shape[0])
                for expert in range(len(experts))
                for role, shape in shapes.items()
            ]
            biases = torch.cat(rows).view(len(experts), -1).to(self._device, torch.float32)
        self._model.set_submodule(
            name, PackedExpertsLayer(layer, stacks, self._activations, biases)
        )

    def _read_expert(
        self, name: str, shapes: dict[str, tuple[int, int]]
    ) -> dict[str, QuantizedWeight]:
        weights = {}
        if self._stored.tensors[fused_name := f"{name}.gate_up_proj"]:
            inner, hidden = shapes["up"]
            fused = self._stored.read(fused_name, 2 * inner, hidden)
            weights = {"gate": fused.slice_rows(0, inner), "up": fused.slice_rows(inner, 2 * inner)}
        for role in shapes.keys() - weights.keys():
            usual, other = (f"{name}.{spelling}" for spelling in SPELLINGS[role])
            weights[role] = self._stored.read(
                other if self._stored.tensors[other] else usual, *shapes[role]
            )
        return weights

    def _freeze_routers(self) -> None:
        """Under "all-linear" PEFT would adapt their parameters, in a way that allows no dropout."""
        for block in self._model.modules():
            router = getattr(block, "gate", getattr(block, "router", None))
            has_packed_experts = isinstance(getattr(block, "experts", None), PackedExpertsLayer)
            if (
                has_packed_experts
                and router is not None
                and not isinstance(router, torch.nn.Linear)
            ):
                for name, parameter in list(router.named_parameters(recurse=False)):
                    delattr(router, name)
                    router.register_buffer(name, parameter.data)


def _own(layer: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The tensors of a layer that a checkpoint holds, without those of its children."""
    named = (*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False))
    return {name: each for name, each in named if name not in layer._non_persistent_buffers_set}


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def _equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.dtype == b.dtype and torch.equal(a, b)


def _only_multiplies(layer: torch.nn.Module) -> bool:
    is_plain = type(layer).forward in (torch.nn.Linear.forward, Conv1D.forward)
    return is_plain or type(layer).__name__ == "FalconLinear"
