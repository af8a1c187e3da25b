"""Checks that each of an adapter's tensors has a place in the model, and fits there."""

from collections.abc import Container, Iterator
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.lora.layers import LogitsProcessorWithLoRA
from vllm.lora.lora_model import LoRAModel
from vllm.lora.lora_weights import LoRALayerWeights
from vllm.lora.model_manager import LoRAModelManager
from vllm.lora.utils import is_in_target_modules
from vllm.model_executor.layers.linear import LinearBase, QKVParallelLinear
from vllm.model_executor.models.utils import is_pp_missing_parameter

from vllm_plugin_lowbit.formats.rounding import is_in_tower

NO_EXPERTS = "lowbit serves no adapters on routed experts."
SAME_MODEL = "Check that it was trained on this model"
# A name's parts as PEFT may have saved them, and as this model may have them. transformers renames
# Mixtral's block, and has mounted the text half of a model with towers in two ways.
RENAMINGS = (
    (".mlp.", ".block_sparse_moe."),
    ("model.language_model.", "model."),
    ("language_model.", ""),
)

logger = init_logger("vllm.lowbit")


def fit_adapter(manager: LoRAModelManager, adapter: LoRAModel) -> str | None:
    """Renames its layers to the model's. Returns a tower's layer that it changes to no effect."""
    places = {name: (inputs, outputs) for name, inputs, outputs in _places(manager)}
    for name in list(adapter.loras):
        _check_factors(name, adapter.loras[name])
        if name not in places:
            _rename(manager, adapter, name, places)
    used = set()
    for name, (inputs, outputs) in places.items():
        if weights := manager._get_lora_layer_weights(adapter, name):
            _check_shapes(weights, inputs, outputs)
            used.add(id(weights))
    unused = {
        name: weights
        for name, weights in adapter.loras.items()
        if id(weights) not in used and not is_pp_missing_parameter(f"{name}.", manager.model)
    }
    # Text never passes through a tower, so an adapter on both still serves it rightly.
    towers = [name for name in unused if _is_idle_tower(manager, name)]
    targets = manager.lora_config.target_modules, manager.packed_modules_mapping
    excluded = [name for name in unused if not is_in_target_modules(name, *targets)]
    lost = [name for name in unused if name not in towers and name not in excluded]
    if lost or (unused and len(unused) == len(adapter.loras)):
        raise ValueError(
            f"The adapter changes {min(lost or unused)}, which matches no layer that takes "
            f"one. {SAME_MODEL}, and the flags --lora-target-modules and "
            "--enable-lora-embedding-modules."
        )
    if excluded:
        logger.warning(
            "lowbit: --lora-target-modules leaves out %d of the adapter's layers, such as %s.",
            len(excluded),
            excluded[0],
        )
    return next((name for name in towers if unused[name].lora_b.any()), None)


def _is_idle_tower(manager: LoRAModelManager, name: str) -> bool:
    is_tower = is_in_tower(name)
    if not manager.supports_mm:
        return is_tower
    towers = (*manager.mm_mapping.tower_model, *manager.mm_mapping.connector)
    return (is_tower or name.startswith(towers)) and manager._get_punica_wrapper(name) is None


def _rename(
    manager: LoRAModelManager, adapter: LoRAModel, name: str, places: Container[str]
) -> None:
    for saved, own in RENAMINGS:
        other = name.replace(saved, own, 1)
        exists = other in places or is_pp_missing_parameter(f"{other}.", manager.model)
        if exists and other not in adapter.loras:
            adapter.loras[other] = adapter.loras.pop(name)
            return


def _places(manager: LoRAModelManager) -> Iterator[tuple[str, int, set[int]]]:
    """Each name that takes an adapter, its inputs, and the numbers of outputs that it may have."""
    for name, wrapper in manager.modules.items():
        inputs, sizes = _sizes_of(wrapper)
        parts = manager.packed_modules.get(name, [name])
        # One name may cover several of the layer's slices, as Qwen3.5's in_proj_qkv does.
        spare = len(sizes) - len(parts)
        for index, part in enumerate(parts):
            starts = range(index, index + spare + 1) if index else [0]
            stops = range(index + 1, index + spare + 2) if index + 1 < len(parts) else [len(sizes)]
            yield part, inputs, {sum(sizes[a:b]) for a in starts for b in stops if a < b}


def _sizes_of(wrapper: Any) -> tuple[int, list[int]]:
    """The inputs, and the outputs of each slice, of the whole layer over all ranks."""
    if isinstance(wrapper, LogitsProcessorWithLoRA):
        return wrapper.hidden_size, [wrapper.vocab_size]
    layer = wrapper.base_layer
    if isinstance(layer, QKVParallelLinear):
        heads = layer.total_num_kv_heads
        queries = layer.total_num_heads * layer.head_size
        return layer.input_size, [queries, heads * layer.head_size, heads * layer.v_head_size]
    if isinstance(layer, LinearBase):
        return layer.input_size, list(getattr(layer, "output_sizes", [layer.output_size]))
    if hasattr(layer, "org_vocab_size"):
        return layer.org_vocab_size, [layer.embedding_dim]
    return layer.in_features, [layer.out_features]


def _check_factors(name: str, weights: LoRALayerWeights) -> None:
    if ".experts." in f"{name}.":
        raise ValueError(
            f"The adapter changes {name}, but {NO_EXPERTS} Train it without that layer."
        )
    for label, factor, scale in (("A", weights.lora_a, 1), ("B", weights.lora_b, weights.scaling)):
        if factor is None:
            raise ValueError(
                f"The adapter lacks the tensor {name}.lora_{label}.weight, though it has that "
                "layer's other factor. Save it again."
            )
        if not torch.isfinite(factor * scale).all():
            raise ValueError(
                f"{name}.lora_{label}.weight holds NaN, or values too large for {factor.dtype}. "
                "If its training diverged, use an earlier checkpoint."
            )


def _check_shapes(weights: LoRALayerWeights, inputs: int, outputs: set[int]) -> None:
    a, b, rank = list(weights.lora_a.shape), list(weights.lora_b.shape), weights.rank
    if a != [rank, inputs] or b not in [[size, rank] for size in outputs]:
        needed = " or ".join(str([size, rank]) for size in sorted(outputs))
        raise ValueError(
            f"The adapter has shapes {a} and {b} for lora_A and lora_B of {weights.module_name}, "
            f"but that layer needs {[rank, inputs]} and {needed} at the rank of {rank} that "
            f"adapter_config.json gives. {SAME_MODEL}."
        )
