"""`lowbit inspect`: what is this model, and will it fit?"""

import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from transformers import PreTrainedConfig

from vllm_plugin_lowbit import kernels
from vllm_plugin_lowbit.checkpoint.draft_layers import layers_with
from vllm_plugin_lowbit.checkpoint.kinds import Checkpoint, Contents
from vllm_plugin_lowbit.checkpoint.opening import open_checkpoint
from vllm_plugin_lowbit.checkpoint.text_files import TOKENIZER_FILES, check_text_files
from vllm_plugin_lowbit.formats import CheckpointError
from vllm_plugin_lowbit.formats.rounding import rounded
from vllm_plugin_lowbit.hf.matching import Expert, Matcher
from vllm_plugin_lowbit.kernels.backends import device_or_default, free_bytes
from vllm_plugin_lowbit.options import Weights
from vllm_plugin_lowbit.tools import geometry, logger
from vllm_plugin_lowbit.weight import QuantizedWeight

OTHERS = "all others"


def inspect(model: str, weights: Weights) -> dict[str, Any]:
    device = device_or_default()
    free = free_bytes(device)
    checkpoint = open_checkpoint(model)
    contents = checkpoint.read()
    check_text_files(Path(contents.config.name_or_path or model), TOKENIZER_FILES)
    survey, config = Survey(contents, device, weights), contents.config.get_text_config()
    state_bytes = geometry.state_bytes_a_sequence(config)
    survey.run()
    groups = sorted(survey.groups.values(), key=lambda group: -group.bytes)
    total = sum(group.bytes for group in groups)
    drafting = _draft_bytes(checkpoint, contents.config) if device.type == "cpu" else 0
    beside = drafting + geometry.server_bytes(config)
    return {
        "model_type": contents.config.model_type,
        "format": contents.format.quant_method,
        "note": contents.warning,
        "device": device.type,
        "layer_groups": [
            asdict(group) | {"bits_per_weight": round(8 * group.bytes / group.weights, 2)}
            for group in groups
        ],
        "weight_bytes": total,
        "draft_layer_bytes": drafting,
        "total_bytes": total + beside if device.type == "cpu" else None,
        "cache_bytes_per_1000_tokens": 1000 * geometry.cache_bytes_a_token(config),
        "state_bytes_per_sequence": state_bytes,
        "free_bytes": free,
        "fits": total < free,
        "tensor_parallel_sizes": geometry.tensor_parallel_sizes(config),
    }


def _draft_bytes(checkpoint: Checkpoint, config: PreTrainedConfig) -> int:
    try:
        layers = layers_with(checkpoint, config)
    except CheckpointError as error:
        logger.warning(f"A server would go without the model's draft layers. {error}")
        return 0
    return layers.held_bytes(config) if layers else 0


class Cost(NamedTuple):
    scheme: str
    kernel: str
    bytes: int


@dataclass
class Group:
    layers: str
    scheme: str
    kernel: str
    count: int = 0
    weights: int = 0
    bytes: int = 0


class Survey(Matcher):
    """Reads and checks a whole checkpoint, but keeps only what each kind of layer will cost."""

    def __init__(self, contents: Contents, device: torch.device, rounding: Weights) -> None:
        is_fp16 = contents.config.dtype == torch.float16
        self._dtype = torch.float16 if is_fp16 else torch.bfloat16  # As vLLM chooses.
        super().__init__(contents, self._dtype)
        self.groups: dict[tuple[str, ...], Group] = {}
        self._device, self._rounding = device, rounding
        self._costs: dict[tuple, Cost] = {}

    def take_tensor(self, name: str, layer: Module, suffix: str, values: torch.Tensor) -> None:
        size = self.in_model_dtype(name, layer, suffix, values).nbytes
        self._count(OTHERS, values.numel(), Cost("floats", "", size))

    def take_weight(self, name: str, layer: Module, weight: QuantizedWeight) -> None:
        is_looked_up = isinstance(layer, torch.nn.Embedding) and name not in self._sources.values()
        cost = self._cost(weight, self.rounding_of(name, layer, self._rounding))
        self._count(name, weight.codes.numel(), cost._replace(kernel="") if is_looked_up else cost)
        if name.endswith("kv_b_proj") and self._device.type != "cpu":  # vLLM also holds floats.
            size = weight.codes.numel()
            self._count(OTHERS, size, Cost("floats", "", size * self._dtype.itemsize))

    def take_tied(self, name: str, layer: Module, source: str) -> None:
        """It costs nothing more."""

    def take_experts(
        self, name: str, layer: Module, experts: Iterator[Expert], biases: torch.Tensor | None
    ) -> None:
        for expert in experts:
            for role, weight in expert.items():
                cost = self._cost(weight, self._format.rounding_of(name, self._rounding), True)
                self._count(f"{name}.*.{role}_proj", weight.codes.numel(), cost)
        if biases is not None:
            self._count(OTHERS, biases.numel(), Cost("floats", "", biases.nbytes))

    def _cost(self, weight: QuantizedWeight, rounding: Weights, is_expert: bool = False) -> Cost:
        """Of all the matrices that are alike, only one is packed."""
        grids = tuple((grid.values.dtype, grid.rows, grid.columns) for grid in weight.grids)
        key = weight.scheme, weight.codes.shape, grids, rounding, is_expert
        if key not in self._costs:
            weight = self._format.narrowed(rounded(weight, rounding), self._dtype)
            packed = kernels.pack(weight, self._device)
            checked = kernels.stack([packed]) if is_expert else packed
            names = kernels.self_check(checked, self._dtype)
            self._costs[key] = Cost(weight.scheme, ", ".join(sorted(names)), packed.data.nbytes)
        return self._costs[key]

    def _count(self, name: str, weights: int, cost: Cost) -> None:
        key = re.sub(r"\.\d+(?=\.|$)", ".*", name), cost.scheme, cost.kernel
        group = self.groups.setdefault(key, Group(*key))
        group.count += 1
        group.weights += weights
        group.bytes += cost.bytes
