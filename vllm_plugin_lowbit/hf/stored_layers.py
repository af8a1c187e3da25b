"""A checkpoint's tensors, under the names of a transformers model's layers."""

import re
from collections import defaultdict
from collections.abc import Sequence

import torch
from transformers import PreTrainedModel, core_model_loading
from transformers.conversion_mapping import get_model_conversion_mapping

from vllm_plugin_lowbit.checkpoint.kinds import Contents
from vllm_plugin_lowbit.checkpoint.tensor_names import NOT_NEEDED, unneeded_tensors
from vllm_plugin_lowbit.formats import CheckpointError, StoredMatrix
from vllm_plugin_lowbit.formats.gpt_oss import split_experts
from vllm_plugin_lowbit.formats.stored import CHECK_FILES
from vllm_plugin_lowbit.weight import QuantizedWeight

STACKED = re.compile(r"(?P<projection>gate_up_proj|up_proj|down_proj)(?P<ending>(_\w+)?)")


class StoredLayers:
    """Takes over the checkpoint's tensors, and frees each once it is used."""

    def __init__(self, model: PreTrainedModel, contents: Contents) -> None:
        self.tensors: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)  # By layer and suffix.
        self._model, self._format = model, contents.format
        self._stored_names: dict[str, str] = {}  # Those that a quantization config's rules use.
        self._tensor_names: dict[str, str] = {}
        mapping = get_model_conversion_mapping(model)
        renamings = [
            each for each in mapping if isinstance(each, core_model_loading.WeightRenaming)
        ]
        converters = [
            each for each in mapping if isinstance(each, core_model_loading.WeightConverter)
        ]
        self.transformers_stacks_experts = any(
            "experts" in source for each in converters for source in each.source_patterns
        )
        inner, outer = (dict(each.named_children()) for each in (model.base_model, model))
        stored = [(name, contents.tensors.pop(name)) for name in list(contents.tensors)]
        contents.tensors.update(self._format.standardized(stored, model.config))
        del stored
        if model.config.model_type == "gpt_oss":
            for stacked in list(contents.tensors):
                contents.tensors.update(split_experts(stacked, contents.tensors.pop(stacked)))
        for stored_name in list(contents.tensors):
            name = core_model_loading.apply_renamings(stored_name, renamings)
            if (
                ".experts." not in name
                and core_model_loading.apply_converters(name, converters)[1] is not None
            ):
                raise NotImplementedError(
                    f"transformers rearranges {stored_name} as it loads {type(model).__name__}, "
                    "which lowbit cannot do."
                )
            if name.partition(".")[0] in inner.keys() - outer.keys():
                name = f"{model.base_model_prefix}.{name}"  # Saved without the head.
            layer, _, suffix = name.rpartition(".")
            self.tensors[layer][suffix] = contents.tensors.pop(stored_name)
            self._stored_names[layer] = stored_name.rpartition(".")[0]
            self._tensor_names[name] = stored_name

    def layer_name(self, layer: str) -> str:
        """As the checkpoint spells it."""
        return self._stored_names.get(layer, layer)

    def has(self, layer: str, suffix: str) -> bool:
        """Whether the checkpoint has this tensor, even if it has been used."""
        return f"{layer}.{suffix}" in self._tensor_names

    def tensor_name(self, layer: str, suffix: str) -> str:
        return self._tensor_names.get(f"{layer}.{suffix}", f"{self.layer_name(layer)}.{suffix}")

    def expert_name(self, layer: str, expert: int, spellings: Sequence[str]) -> str:
        """For experts that are stored together, the name that one would have alone."""
        alone = (self._stored_names.get(f"{layer}.{expert}.{each}") for each in spellings)
        return next(filter(None, alone), f"{self.layer_name(layer)}.{expert}.{spellings[0]}")

    def of_matrix(self, layer: str) -> dict[str, torch.Tensor]:
        suffixes = ("weight", *self._format.suffixes)
        return {key: tensor for key, tensor in self.tensors[layer].items() if key in suffixes}

    def read(self, layer: str, rows: int, columns: int) -> QuantizedWeight:
        tensors = {key: self.tensors[layer].pop(key) for key in self.of_matrix(layer)}
        return self._format.read(StoredMatrix(self.layer_name(layer), rows, columns, tensors))

    def take_bias(self, layer: str, rows: int) -> torch.Tensor:
        matrix = StoredMatrix(layer, rows, 1, self.tensors[layer])
        bias = matrix.bias()
        del self.tensors[layer]["bias"]
        return bias

    def unstack_experts(self, layer: str) -> None:
        """Gives each expert its own part of tensors that hold them all."""
        for key in list(self.tensors[layer]):
            if (match := STACKED.fullmatch(key)) and self.tensors[layer][key].dim():
                for expert, part in enumerate(self.tensors[layer].pop(key)):
                    own = f"{layer}.{expert}.{match['projection']}"
                    self.tensors[own]["weight" + match["ending"]] = part

    def check_all_used(self) -> None:
        unexpected = self._model._keys_to_ignore_on_load_unexpected or ()
        ignored = (NOT_NEEDED, unneeded_tensors(self._model.config), *unexpected)
        for layer, tensors in self.tensors.items():
            for suffix, tensor in tensors.items():
                name = f"{layer}.{suffix}"
                is_empty_bias = suffix == "bias" and not tensor.any()  # AutoGPTQ writes them.
                if not is_empty_bias and not any(re.search(each, name) for each in ignored):
                    raise CheckpointError(
                        f"{name} has no place in the model that its config describes. "
                        + CHECK_FILES
                    )
