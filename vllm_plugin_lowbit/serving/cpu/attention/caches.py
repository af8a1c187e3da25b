"""What the runner and a draft model ask of every layer that remembers earlier tokens."""

from typing import Any, NamedTuple

import numpy as np
import torch
from vllm.config import VllmConfig

from vllm_plugin_lowbit.kernels.attention import Sequences

# Drafts of all requests. By then a token costs nearly as much as it would in any other step.
MOST_IN_A_STEP = 64


class Step(NamedTuple):
    """Each has a number for each sequence."""

    prompt_lengths: np.ndarray
    drafts: np.ndarray  # How many of its last tokens are drafts.


class Cache:
    """The defaults suit one with a place for each token, which the next draft just overwrites."""

    is_recurrent = False  # Then a block is one sequence's state, which cannot go back.

    def block_shapes(self, layer: Any, tokens: int) -> list[tuple[int, ...]]:
        """One for each tensor of `layer.kv_cache`, without the dimension of blocks."""
        return [(tokens, layer.head_size)]

    def begin_step(self, step: Step) -> None:
        """A step plan runs no Python, so what varies must go into tensors that the plan holds."""

    def keep_drafts(self, rows: torch.Tensor, sequences: Sequences) -> None:
        """`rows` are the right ones among the step's drafts, and `sequences` has only those."""


def caches_of(config: VllmConfig) -> dict[str, Cache]:
    """By the name of each one's layer, once the model is built."""
    layers = config.compilation_config.static_forward_context
    holders = {name: getattr(layer, "impl", layer) for name, layer in layers.items()}
    return {name: holder for name, holder in holders.items() if isinstance(holder, Cache)}


def owner_of(name: str, config: VllmConfig) -> str:
    """The layer whose cache this one reads, which is usually itself."""
    layer = config.compilation_config.static_forward_context[name]
    return getattr(layer, "kv_sharing_target_layer_name", None) or name
