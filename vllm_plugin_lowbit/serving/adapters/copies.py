"""The copies of the embedding and the head that PEFT saves beside an adapter on them.

They cannot be swapped in for one request, so each must be what the model already has.
"""

from typing import Any

import torch
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from vllm_plugin_lowbit.formats.precision import Precision
from vllm_plugin_lowbit.serving.layers.embedding import LowbitEmbeddingMethod

ROWS_AT_A_TIME = 1024


def check_copy(model: torch.nn.Module, name: str, stored: torch.Tensor, is_tied: bool) -> None:
    """The adapter may come from the original model, so rounding errors are allowed for."""
    is_head = "lm_head" in name.split(".")
    layer = _find(model, "lm_head" if is_head and not is_tied else "embed_tokens")
    if layer is None:  # Another rank of the pipeline has it.
        return
    advice = (
        "Only the low-rank factors of an adapter can be served. Merge it into the original model "
        "and serve that, or, if this matrix was not trained, save the adapter with "
        "save_embedding_layers=False."
    )
    if list(stored.shape) != (shape := [layer.org_vocab_size, layer.embedding_dim]):
        raise ValueError(
            f"{name} has shape {list(stored.shape)}, but the model's {shape}. {advice}"
        )
    first, stop = layer.shard_indices.org_vocab_start_index, layer.shard_indices.org_vocab_end_index
    is_packed = isinstance(layer.quant_method, LowbitEmbeddingMethod)
    precision = layer.quant_method.cut.precision if is_packed else Precision()
    for ids in torch.arange(stop - first).split(ROWS_AT_A_TIME):
        served = layer.quant_method.embedding(layer, ids.to(layer.weight.device)).float().cpu()
        if not (is_same := precision.are_same(stored[first + ids], served)).all():
            token = first + int(ids[~is_same][0])
            raise ValueError(f"{name} differs from the model's, first at token {token}. {advice}")


def _find(model: torch.nn.Module, name: str) -> Any:
    kind = ParallelLMHead if name == "lm_head" else VocabParallelEmbedding
    for path, layer in model.named_modules():
        if isinstance(layer, kind) and path.removesuffix(".base_layer").endswith(name):
            return layer
    return None
