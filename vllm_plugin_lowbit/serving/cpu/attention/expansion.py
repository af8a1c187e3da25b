"""Which tokens of a prompt take the expanded form of latent attention.

The form depends only on a token's position and its prompt's length, so no batch, cut or preemption
changes a bit. Only whole blocks are expanded, since a step pays for all the earlier tokens' keys
however few queries it has: a short turn of a long chat stays absorbed.
"""

from typing import TypeVar

import numpy as np
from vllm.config import ModelConfig

from vllm_plugin_lowbit.serving.models.traits import has_sparse_attention

FIRST_POSITION, BLOCK = 2048, 512
FEWEST_TOKENS = 256  # In a step. With fewer, expanding is the slower form.

Lengths = TypeVar("Lengths", int, np.ndarray)


def may_expand(model: ModelConfig) -> bool:
    return model.use_mla and not has_sparse_attention(model)


def expanded_span(prompt_lengths: Lengths) -> tuple[int, Lengths]:
    """Never the last token, so that a step which needs only that one of a layer expands nothing."""
    return FIRST_POSITION, (prompt_lengths - 1) // BLOCK * BLOCK
