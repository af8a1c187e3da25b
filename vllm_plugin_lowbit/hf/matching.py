"""Matches each layer of an empty transformers model with its stored tensors, and checks them."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate import init_empty_weights
from torch.nn import Module
from tqdm.auto import tqdm
from transformers import (
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)
from transformers.pytorch_utils import Conv1D
from transformers.utils.logging import is_progress_bar_enabled

from vllm_plugin_lowbit.checkpoint.kinds import Contents
from vllm_plugin_lowbit.checkpoint.mapped_pages import MappedPages
from vllm_plugin_lowbit.checkpoint.model_config import takes_images
from vllm_plugin_lowbit.formats import CheckpointError, StoredMatrix
from vllm_plugin_lowbit.formats.rounding import TOWERS, is_in_tower
from vllm_plugin_lowbit.hf.experts import SPELLINGS, can_pack, shapes_of
from vllm_plugin_lowbit.hf.stored_layers import StoredLayers
from vllm_plugin_lowbit.options import Weights
from vllm_plugin_lowbit.weight import FLOAT_DTYPES, QuantizedWeight

MATRICES = (torch.nn.Linear, torch.nn.Embedding, Conv1D)
Expert = dict[str, QuantizedWeight]  # By role: gate, up and down.


class Matcher(ABC):
    """A subclass takes what is read, one layer at a time."""

    def __init__(self, contents: Contents, dtype: torch.dtype) -> None:
        config, self._format = contents.config, contents.format
        if type(config) in MODEL_FOR_MASKED_LM_MAPPING and not vars(config).get("is_decoder"):
            raise CheckpointError(
                f"A {config.model_type} model gives embeddings or scores and not text. Only vLLM "
                "runs it."
            )
        # With any vision tower, so that an adapter's layers have the names that vLLM knows.
        builder = AutoModelForImageTextToText if takes_images(config) else AutoModelForCausalLM
        with init_empty_weights(include_buffers=False):
            self.model = model = builder.from_config(config, dtype=dtype, trust_remote_code=False)
        self._pages = MappedPages(contents.tensors.values())
        self._stored = StoredLayers(model, contents)
        towers = [name for name in TOWERS if hasattr(model.base_model, name)]
        has_tower = any(map(is_in_tower, self._stored.tensors))
        self.lacks_towers = bool(towers) and contents.format.may_lack_towers and not has_tower
        for name in towers if self.lacks_towers else ():
            setattr(model.base_model, name, None)
        self._sources = {
            target.removesuffix(".weight"): source.rpartition(".")[0]
            for target, source in model.all_tied_weights_keys.items()
            if target.endswith(".weight")
        }

    @abstractmethod
    def take_tensor(self, name: str, layer: Module, suffix: str, values: torch.Tensor) -> None: ...

    @abstractmethod
    def take_weight(self, name: str, layer: Module, weight: QuantizedWeight) -> None: ...

    @abstractmethod
    def take_tied(self, name: str, layer: Module, source: str) -> None: ...

    @abstractmethod
    def take_experts(
        self, name: str, layer: Module, experts: Iterator[Expert], biases: torch.Tensor | None
    ) -> None: ...

    def wants_as_weight(self, name: str, layer: Module) -> bool:
        """Whether a float matrix comes to `take_weight`, as it is stored, or to `take_tensor`."""
        return True

    def run(self) -> None:
        self.match(lambda name: True)
        self._stored.check_all_used()

    def match(self, is_wanted: Callable[[str], bool]) -> None:
        self._use_one_copy_of_tied_layers()
        layers = [(name, layer) for name, layer in self.model.named_modules() if _own(layer)]
        layers = [(name, layer) for name, layer in layers if is_wanted(name)]
        layers.sort(key=lambda named: named[0] in self._sources)
        hidden = not is_progress_bar_enabled()
        for name, layer in tqdm(layers, "Reading", unit=" layers", disable=hidden, delay=1):
            is_stacked = "down_proj" in self._stored.tensors[name]
            if hasattr(layer, "has_gate") and (can_pack(layer) or not is_stacked):
                self._match_experts(name, layer)
            elif self._stored.tensors.get(f"{name}.0.down_proj"):
                raise NotImplementedError(
                    f"lowbit cannot fill transformers' {type(layer).__name__} with experts that "
                    "are stored one by one. Only vLLM runs this checkpoint."
                )
            else:
                self._match_layer(name, layer)
            self._pages.release()

    def _use_one_copy_of_tied_layers(self) -> None:
        """A head that is stored with other values than its embedding is not tied."""
        for target, source in list(self._sources.items()):
            own, shared = (self._stored.of_matrix(name) for name in (target, source))
            if own and not shared:
                self._stored.tensors[source].update(own)
            elif own and not _are_same(own, shared):
                del self._sources[target]
                self._untie()
                continue
            for suffix in own:
                del self._stored.tensors[target][suffix]

    def _untie(self) -> None:
        """Or transformers would tie them again whenever it is asked to."""
        for config in (self.model.config, self.model.config.get_text_config()):
            config.tie_word_embeddings = False
        self.model.all_tied_weights_keys = {}

    def _match_layer(self, name: str, layer: Any) -> None:
        wanted = _own(layer)
        is_matrix = "weight" in wanted and layer.weight.dim() == 2
        for suffix in wanted.keys() - ({"weight"} if is_matrix else set()):
            self._match_tensor(name, layer, suffix)
        if not is_matrix:
            return
        if name in self._sources:
            return self.take_tied(name, layer, self._sources[name])
        stored = self._stored.of_matrix(name)
        if stored.keys() - {"weight"} or any(t.dtype not in FLOAT_DTYPES for t in stored.values()):
            turn = -1 if isinstance(layer, Conv1D) else 1
            self.take_weight(name, layer, self._stored.read(name, *layer.weight.shape[::turn]))
        elif stored and isinstance(layer, MATRICES) and self.wants_as_weight(name, layer):
            values = self._take_stored(name, layer, "weight")
            turned = values.T if isinstance(layer, Conv1D) else values
            self.take_weight(name, layer, QuantizedWeight(turned))
        else:
            self._match_tensor(name, layer, "weight")

    def _match_tensor(self, name: str, layer: Module, suffix: str) -> None:
        if suffix not in self._stored.tensors[name] and not getattr(layer, suffix).is_meta:
            ignored = self.model._keys_to_ignore_on_load_missing or ()
            if any(re.search(each, f"{name}.{suffix}") for each in ignored):
                return
        self.take_tensor(name, layer, suffix, self._take_stored(name, layer, suffix))

    def _take_stored(self, name: str, layer: Module, suffix: str) -> torch.Tensor:
        matrix, old = StoredMatrix(name, 0, 0), getattr(layer, suffix)
        if (stored := self._stored.tensors[name].pop(suffix, None)) is None:
            raise matrix.error(suffix, "is missing from the checkpoint")
        if (stored.shape, stored.dtype in FLOAT_DTYPES) != (old.shape, old.is_floating_point()):
            found, needed = (f"{each.dtype} {list(each.shape)}" for each in (stored, old))
            raise matrix.error(suffix, f"is {found}, but the model's config needs {needed}")
        return matrix.finite(suffix, stored) if isinstance(old, torch.nn.Parameter) else stored

    def in_model_dtype(
        self, name: str, layer: Module, suffix: str, stored: torch.Tensor
    ) -> torch.Tensor:
        """A copy, which no longer needs the file."""
        old, precise = getattr(layer, suffix), self.model._keep_in_fp32_modules_strict or ()
        dtype = torch.float32 if any(each in f"{name}.{suffix}" for each in precise) else old.dtype
        values = stored.to(dtype, copy=True)
        is_narrowed = dtype not in (stored.dtype, torch.float32)
        may_overflow = is_narrowed and isinstance(old, torch.nn.Parameter)
        return StoredMatrix(name, 0, 0).finite(suffix, values) if may_overflow else values

    def rounding_of(self, name: str, layer: Module, asked: Weights) -> Weights:
        """What the engine's `weights` option does to this layer on a CPU."""
        is_embedding = isinstance(layer, torch.nn.Embedding)
        return "keep" if is_embedding else self._format.rounding_of(name, asked)

    def _match_experts(self, name: str, layer: Any) -> None:
        self._stored.unstack_experts(name)
        shapes, biases = shapes_of(layer), None
        names = [f"{name}.{expert}" for expert in range(len(layer.down_proj))]
        if layer.has_bias:
            rows = [
                self._stored.take_bias(f"{expert}.{role}_proj", shape[0])
                for expert in names
                for role, shape in shapes.items()
            ]
            biases = torch.cat(rows).view(len(names), -1).float()
        self.take_experts(name, layer, (self._read_expert(each, shapes) for each in names), biases)

    def _read_expert(self, name: str, shapes: dict[str, tuple[int, int]]) -> Expert:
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


def _own(layer: Module) -> dict[str, torch.Tensor]:
    """The tensors of a layer that a checkpoint holds, without those of its children."""
    named = (*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False))
    return {name: each for name, each in named if name not in layer._non_persistent_buffers_set}


def _are_same(ours: dict[str, torch.Tensor], theirs: dict[str, torch.Tensor]) -> bool:
    return ours.keys() == theirs.keys() and all(
        ours[key].dtype == theirs[key].dtype and torch.equal(ours[key], theirs[key]) for key in ours
    )
