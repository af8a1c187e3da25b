"""The copies of the embedding and the head that PEFT saves beside an adapter on them.

They cannot be swapped in for one request, so each must be what the model already has.
"""

import re
from typing import Any

import torch
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

COPY = re.compile(r"(?:^|\.)(embed_tokens|lm_head)\.(?:base_layer\.)?weight$")
ROWS_AT_A_TIME = 1024
BFLOAT16_BITS = 9  # As precise as integers of this width, and the model may have been cast to it.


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
    weights = getattr(layer.quant_method, "weights", None)
    data = weights[0].data if weights else layer.weight
    bits = min(BFLOAT16_BITS, 8 * data.nbytes // max(1, (stop - first) * layer.embedding_dim))
    for ids in torch.arange(stop - first).split(ROWS_AT_A_TIME):
        served = layer.quant_method.embedding(layer, ids.to(data.device)).float().cpu()
        peaks = served.abs().amax(1)
        # One step of the rounding. Rows near zero may share their scale with larger ones.
        steps = peaks.clamp(min=peaks.median() / 8) * 2.0 ** (1 - bits)
        errors = (stored[first + ids].float() - served).square().mean(1).sqrt()
        if not (is_same := errors <= 0.75 * steps).all():
            token = first + int(ids[~is_same][0])
            raise ValueError(f"{name} differs from the model's, first at token {token}. {advice}")


def _find(model: torch.nn.Module, name: str) -> Any:
    kind = ParallelLMHead if name == "lm_head" else VocabParallelEmbedding
    for path, layer in model.named_modules():
        if isinstance(layer, kind) and path.removesuffix(".base_layer").endswith(name):
            return layer
    return None
