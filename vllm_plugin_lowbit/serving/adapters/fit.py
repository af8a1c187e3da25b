"""Finds the place of each of an adapter's tensors in a model as vLLM has built it."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from vllm.lora.layers import LogitsProcessorWithLoRA
from vllm.lora.lora_model import LoRAModel
from vllm.lora.model_manager import LoRAModelManager
from vllm.lora.utils import is_in_target_modules
from vllm.model_executor.layers.linear import LinearBase, QKVParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.utils import get_pp_missing_layer_names

from vllm_plugin_lowbit.checkpoint.adapters.checks import Adapter, check_fit, no_place_for
from vllm_plugin_lowbit.checkpoint.adapters.factors import HEAD, Factors, plain_name
from vllm_plugin_lowbit.formats.precision import Precision
from vllm_plugin_lowbit.formats.rounding import is_in_tower
from vllm_plugin_lowbit.serving.layers.embedding import LowbitEmbeddingMethod
from vllm_plugin_lowbit.serving.log_lines import logger

FLAGS = "Check --lora-target-modules and --enable-lora-embedding-modules too."


def fit_adapter(manager: LoRAModelManager, adapter: LoRAModel) -> str | None:
    """Renames its layers to the model's. Returns a tower's layer that it changes to no effect."""
    places = {name: (inputs, outputs) for name, inputs, outputs in _places(manager)}
    by_plain_name = {plain_name(name): name for name in places}
    for name in adapter.loras.keys() - places.keys():
        if (place := by_plain_name.get(plain_name(name))) and place not in adapter.loras:
            adapter.loras[place] = adapter.loras.pop(name)
    used = set()
    for name, (inputs, outputs) in places.items():
        if weights := manager._get_lora_layer_weights(adapter, name):
            check_fit(weights.module_name, Factors(weights.lora_a, weights.lora_b), inputs, outputs)
            used.add(id(weights))
    missing = get_pp_missing_layer_names(manager.model)
    elsewhere = tuple(f"{plain_name(name.rstrip('.'))}." for name in missing)
    unused = {
        name: weights
        for name, weights in adapter.loras.items()
        if id(weights) not in used and not f"{plain_name(name)}.".startswith(elsewhere)
    }
    # Text never passes through a tower, so an adapter on both still serves it rightly.
    towers = [name for name in unused if _is_idle_tower(manager, name)]
    targets = manager.lora_config.target_modules, manager.packed_modules_mapping
    excluded = [name for name in unused if not is_in_target_modules(name, *targets)]
    lost = [name for name in unused if name not in towers and name not in excluded]
    if lost or (unused and len(unused) == len(adapter.loras)):
        raise no_place_for(min(lost or unused), FLAGS)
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


def check_copies(model: torch.nn.Module, adapter: Adapter, is_tied: bool) -> None:
    """They cannot be swapped in for one request. Each rank checks the rows that it holds."""
    for name in adapter.copies:
        if layer := _find(model, HEAD if name == HEAD and not is_tied else "embed_tokens"):
            method, shard = layer.quant_method, layer.shard_indices
            adapter.check_copy(
                name,
                [layer.org_vocab_size, layer.embedding_dim],
                method.cut.precision if isinstance(method, LowbitEmbeddingMethod) else Precision(),
                partial(_rows_of, layer),
                range(shard.org_vocab_start_index, shard.org_vocab_end_index),
            )


def _find(model: torch.nn.Module, name: str) -> VocabParallelEmbedding | None:
    """None if another rank of the pipeline has it."""
    for path, layer in model.named_modules():
        is_named = path.removesuffix(".base_layer").endswith(name)
        if is_named and isinstance(layer, VocabParallelEmbedding):
            return layer
    return None


def _rows_of(layer: VocabParallelEmbedding, start: int, stop: int) -> torch.Tensor:
    ids = torch.arange(start, stop, device=layer.get_parameter("weight").device)
    ids -= layer.shard_indices.org_vocab_start_index
    return layer.quant_method.embedding(layer, ids).float().cpu()
