"""Which tokens of a prompt take the expanded form of latent attention.

The form depends only on a token's position and its prompt's length, so no batch, cut or preemption
changes a bit. Only whole blocks are expanded, since a step pays for all the earlier tokens' keys
however few queries it has: a short turn of a long chat stays absorbed.
"""

import numpy as np
import torch
from vllm.config import ModelConfig

from vllm_plugin_lowbit.serving.cpu.attention.latent import LowbitLatentAttention
from vllm_plugin_lowbit.serving.models.traits import has_sparse_attention

FIRST_POSITION, BLOCK = 2048, 512
FEWEST_TOKENS = 256  # In a step. With fewer, expanding is the slower form.


def may_expand(model: ModelConfig) -> bool:
    return model.use_mla and not has_sparse_attention(model)


def expanded_positions(prompt_length: int) -> range:
    """Never the last, so that a step which needs only that one of a layer expands nothing."""
    return range(FIRST_POSITION, (prompt_length - 1) // BLOCK * BLOCK)


class Expansion:
    """Tells a model's layers, before each step."""

    def __init__(self, model: torch.nn.Module, sequences: int) -> None:
        self._ranges = torch.zeros(sequences, 2, dtype=torch.int32)
        for layer in model.modules():
            if isinstance(impl := getattr(layer, "impl", None), LowbitLatentAttention):
                impl.expanded = self._ranges

    def announce(self, prompt_lengths: np.ndarray) -> None:
        ranges = map(expanded_positions, prompt_lengths.tolist())
        self._ranges.numpy()[: len(prompt_lengths)] = [(span.start, span.stop) for span in ranges]
