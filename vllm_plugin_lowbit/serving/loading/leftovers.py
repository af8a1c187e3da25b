"""What becomes of the stored tensors that a model's loading code drops."""

import copy
import functools
import re
from typing import Any

import torch
from vllm.config import ModelConfig
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.linear import ColumnParallelLinear, LinearBase
from vllm.model_executor.models.utils import StageMissingLayer

from vllm_plugin_lowbit.checkpoint.tensor_names import HEAD, NOT_NEEDED
from vllm_plugin_lowbit.formats import CheckpointError, StoredMatrix
from vllm_plugin_lowbit.formats.stored import CHECK_FILES
from vllm_plugin_lowbit.serving.loading.ledger import Ledger
from vllm_plugin_lowbit.serving.loading.tied_head import TiedHead

# vLLM builds a tower only if it is switched on, and then only as far as the model looks into it.
TOWER = re.compile(r"^(\w+\.){0,2}\w*(vision|visual|audio|speech|image|multi_modal|talker|2wav)")
FROM_LAYER_NUMBER = re.compile(r"(?<=\.)\d+\..*")


class Leftovers:
    def __init__(
        self, model: torch.nn.Module, config: ModelConfig, ledger: Ledger, head: TiedHead
    ) -> None:
        self._model, self._config, self._ledger, self._head = model, config, ledger, head

    def settle(self) -> None:
        """Uses each bias that transformers would, and refuses whatever else could matter."""
        dropped = {name for name in sorted(self._ledger.unused) if not self._add_bias(name)}
        names = [name for name in sorted(_on_every_stage(dropped)) if not self._is_harmless(name)]
        names += filter(self._is_surplus_bias_of_head, self._ledger.biases.keys() - dropped)
        if not names:
            return
        more = f" (with {len(names) - 1} more)" if len(names) > 1 else ""
        if self._in_transformers(names[0]) is not None:
            raise CheckpointError(
                f"{names[0]} has no place in vLLM's own code for {self._config.architecture}"
                f"{more}. Try --model-impl transformers."
            )
        raise CheckpointError(
            f"{names[0]} has no place in the model that its config describes{more}. {CHECK_FILES}"
        )

    def _add_bias(self, name: str) -> bool:
        """vLLM builds some layers without one whatever the config says, such as Qwen3's o_proj."""
        owner, bias = name.removesuffix(".bias"), self._ledger.biases.get(name)
        layer: Any
        layer, shard = self._ledger.destinations.get(owner, (None, ()))
        if bias is None or not isinstance(layer, LinearBase) or layer.skip_bias_add:
            return False
        if not bias.any() or (expected := self._in_transformers(name)) is None:
            return False
        StoredMatrix(owner, len(expected), 1, {"bias": bias}).bias()
        if layer.bias is None:
            size, device = sum(layer.output_partition_sizes), layer.weight.device
            zeros = torch.zeros(size, dtype=layer.params_dtype, device=device)
            layer.bias = torch.nn.Parameter(zeros, requires_grad=False)
            if isinstance(layer, ColumnParallelLinear):
                layer.bias.output_dim = 0
        load: Any = layer.weight_loader
        load(layer.bias, bias, *(each for each in shard if each is not None))
        return True

    def _is_surplus_bias_of_head(self, name: str) -> bool:
        """vLLM's Transformers backend adds any that is stored, which transformers does not."""
        if not HEAD.search(name) or not self._ledger.biases[name].any():
            return False
        model: Any = self._transformers_model
        return model is not None and model.get_output_embeddings().bias is None

    def _is_harmless(self, name: str) -> bool:
        bias = self._ledger.biases.get(name)
        if bias is not None and not bias.any():  # AutoGPTQ writes them.
            return True
        if bias is not None and TOWER.search(name) and self._has_loaded_weight(name):
            return False
        if self._config.runner_type == "pooling" and not FROM_LAYER_NUMBER.search(name):
            return True  # A head of any kind.
        if HEAD.search(name):
            return self._head.is_copy(name)
        if NOT_NEEDED.search(name) or TOWER.search(name) or self._is_left_out(name):
            return True
        ignored = getattr(self._transformers_model, "_keys_to_ignore_on_load_unexpected", None)
        return any(re.search(pattern, name) for pattern in ignored or ())

    def _has_loaded_weight(self, bias: str) -> bool:
        return bias.removesuffix(".bias") in self._ledger.destinations

    def _is_left_out(self, name: str) -> bool:
        """Whether the model drops it by name, or it is in a part that is switched off."""
        mapper = getattr(self._model, "hf_to_vllm_mapper", None)
        own = mapper.map_name(name) if mapper else name
        return own is None or own.startswith(self._absent_parts)

    @functools.cached_property
    def _absent_parts(self) -> tuple[str, ...]:
        parts = self._model.named_modules()
        return tuple(f"{name}." for name, part in parts if isinstance(part, StageMissingLayer))

    def _in_transformers(self, name: str) -> torch.Tensor | None:
        return self._transformers_parameters.get(_without_prefix(name))

    @functools.cached_property
    def _transformers_parameters(self) -> dict[str, torch.Tensor]:
        model = self._transformers_model
        named = model.named_parameters(remove_duplicate=False) if model is not None else ()
        return {_without_prefix(name): parameter for name, parameter in named}

    @functools.cached_property
    def _transformers_model(self) -> torch.nn.Module | None:
        """The language model, without memory. Most checkpoints never need it."""
        from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

        config = copy.deepcopy(self._config.hf_text_config)
        if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            return None
        config._attn_implementation = "eager"
        build: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        try:
            with torch.device("meta"):
                return build(config)
        except (AttributeError, KeyError, TypeError):  # vLLM has changed the config for itself.
            return None


def _without_prefix(name: str) -> str:
    """A language model's layers have another one under a tower."""
    match = FROM_LAYER_NUMBER.search(name)
    return match[0] if match and not TOWER.search(name) else name


def _on_every_stage(dropped: set[str]) -> set[str]:
    """Each stage of a pipeline drops the others' tensors."""
    stages = get_pp_group()
    if stages.world_size == 1:
        return dropped
    gathered: list[set[str]] = [set()] * stages.world_size
    torch.distributed.all_gather_object(gathered, dropped, group=stages.cpu_group)
    return set.intersection(*gathered)
