"""Lets a packed head answer in the `head_dtype` that the model or the user asks for.

vLLM allows that only for a head of its own. This can go when it asks the head's method.
"""

from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.layers.logits_processor import LogitsProcessor

from vllm_plugin_lowbit.serving.layers.embedding import LowbitEmbeddingMethod
from vllm_plugin_lowbit.serving.patching import patch


@patch(LogitsProcessor)
def _apply_head(
    stock: Callable,
    self: LogitsProcessor,
    lm_head: Any,
    hidden_states: torch.Tensor,
    embedding_bias: Any,
) -> torch.Tensor:
    if self.head_dtype and isinstance(lm_head.quant_method, LowbitEmbeddingMethod):
        hidden_states = hidden_states.to(self.head_dtype)  # It answers in the dtype of its input.
    return stock(self, lm_head, hidden_states, embedding_bias)
