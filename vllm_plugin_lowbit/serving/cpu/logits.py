"""Logits in fp32, whatever the model's dtype. In 16 bits the likeliest tokens often tie."""

from typing import Any

import torch
from vllm.model_executor.layers.logits_processor import LogitsProcessor

from vllm_plugin_lowbit.serving.layers.embedding import LowbitEmbeddingMethod


@LogitsProcessor.register_oot
class Fp32LogitsProcessor(LogitsProcessor):
    def _apply_head(
        self, lm_head: Any, hidden_states: torch.Tensor, embedding_bias: torch.Tensor | None
    ) -> torch.Tensor:
        if isinstance(lm_head.quant_method, LowbitEmbeddingMethod):  # It answers in the dtype of x.
            return lm_head.quant_method.apply(lm_head, hidden_states.float(), bias=embedding_bias)
        return super()._apply_head(lm_head, hidden_states, embedding_bias).float()
