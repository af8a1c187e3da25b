"""Gives a transformers model without parameters its tensors, and packs the quantized ones."""

import re
from collections import defaultdict
from typing import Any

import torch
from tqdm.auto import tqdm
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, apply_renamings
from transformers.pytorch_utils import Conv1D
from transformers.utils.logging import is_progress_bar_enabled

from vllm_plugin_lowbit import kernels
from vllm_plugin_lowbit.formats import CheckpointError, StoredMatrix
from vllm_plugin_lowbit.formats.stored import DOWNLOAD_AGAIN, FLOAT_DTYPES
from vllm_plugin_lowbit.hf.checkpoint import Checkpoint
from vllm_plugin_lowbit.hf.embedding import PackedEmbedding
from vllm_plugin_lowbit.hf.experts import SPELLINGS, PackedExpertsLayer, shapes_of
from vllm_plugin_lowbit.hf.linear import PackedLinear
from vllm_plugin_lowbit.kernels.dense import Activations
from vllm_plugin_lowbit.weight import QuantizedWeight

# Scales for a KV cache in FP8, and tables that older code stored although it computes them.
NOT_NEEDED = (
    r"\.([qkv]|kv|prob)_(scale|zero_point)$",
    r"\.inv_freq$",
    r"\.(attn|attention)\.(masked_)?bias$",
)


class Filler:
    def __init__(
        self,
        model: PreTrainedModel,
        checkpoint: Checkpoint,
        device: torch.device,
        activations: Activations,
    ) -> None:
        self._model, self._format = model, checkpoint.format
        self._device, self._activations = device, activations
        self._stored = _by_layer(model, checkpoint.tensors)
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
            if hasattr(layer, "has_gate") and "down_proj" not in self._stored[name]:
                self._pack_experts(name, layer)
            else:
                self._fill_layer(name, layer)
        self._check_all_used()

    def _use_one_copy_of_tied_layers(self) -> None:
        """A head that is stored with other values than its embedding is not tied."""
        for target, source in list(self._sources.items()):
            own, shared = (self._matrix_tensors(name) for name in (target, source))
            if own and not shared:
                self._stored[source].update(own)
            elif own and not (
                own.keys() == shared.keys() and all(_equal(own[key], shared[key]) for key in own)
            ):
                del self._sources[target]
                self._untie()
                continue
            for suffix in own:
                del self._stored[target][suffix]

    def _untie(self) -> None:
        """Or transformers would tie them again whenever it is asked to."""
        for config in (self._model.config, self._model.config.get_text_config()):
            config.tie_word_embeddings = False
        self._model.all_tied_weights_keys = {}

    def _matrix_tensors(self, name: str) -> dict[str, torch.Tensor]:
        suffixes = ("weight", *self._format.suffixes)
        return {key: tensor for key, tensor in self._stored[name].items() if key in suffixes}

    def _read(self, name: str, rows: int, columns: int) -> QuantizedWeight:
        tensors = {key: self._stored[name].pop(key) for key in self._matrix_tensors(name)}
        return self._format.read(StoredMatrix(name, rows, columns, tensors))

    def _fill_layer(self, name: str, layer: Any) -> None:
        wanted = _own(layer)
        is_matrix = "weight" in wanted and layer.weight.dim() == 2
        for suffix in wanted.keys() - ({"weight"} if is_matrix else set()):
            self._fill_tensor(name, layer, suffix)
        if not is_matrix:
            return
        if name in self._sources:
            return self._tie(name, layer, self._model.get_submodule(self._sources[name]))
        stored = self._matrix_tensors(name)
        if stored.keys() <= {"weight"} and all(t.dtype in FLOAT_DTYPES for t in stored.values()):
            return self._fill_tensor(name, layer, "weight")
        turn = -1 if isinstance(layer, Conv1D) else 1
        self._place(name, layer, self._read(name, *layer.weight.shape[::turn]))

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
        if (stored := self._stored[name].pop(suffix, None)) is None:
            ignored = self._model._keys_to_ignore_on_load_missing or ()
            if not old.is_meta and any(re.search(each, f"{name}.{suffix}") for each in ignored):
                return
            raise matrix.error(suffix, "is missing from the checkpoint")
        if (stored.shape, stored.is_floating_point()) != (old.shape, old.is_floating_point()):
            found, needed = (f"{each.dtype} {list(each.shape)}" for each in (stored, old))
            raise matrix.error(suffix, f"is {found}, but the model's config needs {needed}")
        precise = self._model._keep_in_fp32_modules_strict or ()
        dtype = torch.float32 if any(each in f"{name}.{suffix}" for each in precise) else old.dtype
        values = stored.to(self._device, dtype, copy=True)
        if isinstance(old, torch.nn.Parameter):
            values = torch.nn.Parameter(matrix.finite(suffix, values), old.requires_grad)
        setattr(layer, suffix, values)

    def _pack_experts(self, name: str, layer: Any) -> None:
        stacks = {}
        for role, shape in shapes_of(layer).items():
            usual, other = SPELLINGS[role]
            spelled = other if f"{name}.0.{other}" in self._stored else usual
            names = (f"{name}.{expert}.{spelled}" for expert in range(len(layer.down_proj)))
            stacks[role] = kernels.stack(
                [kernels.pack(self._read(n, *shape), self._device) for n in names]
            )
        self._model.set_submodule(name, PackedExpertsLayer(layer, stacks, self._activations))

    def _check_all_used(self) -> None:
        ignored = (*NOT_NEEDED, *(self._model._keys_to_ignore_on_load_unexpected or ()))
        for layer, tensors in self._stored.items():
            for suffix, tensor in tensors.items():
                name = f"{layer}.{suffix}"
                is_empty_bias = suffix == "bias" and not tensor.any()  # AutoGPTQ writes them.
                if not is_empty_bias and not any(re.search(each, name) for each in ignored):
                    raise CheckpointError(
                        f"{name} has no place in the model that its config describes. "
                        + DOWNLOAD_AGAIN
                    )


def _by_layer(
    model: PreTrainedModel, tensors: dict[str, torch.Tensor]
) -> dict[str, dict[str, torch.Tensor]]:
    """Empties `tensors`, so that each is freed once it is used. Layers get the model's names."""
    renamings = [
        each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)
    ]
    prefix, tops = model.base_model_prefix, dict(model.named_children())
    layers: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    for stored_name in list(tensors):
        name = apply_renamings(stored_name, renamings)
        if name.partition(".")[0] in dict(model.base_model.named_children()).keys() - tops.keys():
            name = f"{prefix}.{name}"  # Saved without the head.
        layer, _, suffix = name.rpartition(".")
        layers[layer][suffix] = tensors.pop(stored_name)
    return layers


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
