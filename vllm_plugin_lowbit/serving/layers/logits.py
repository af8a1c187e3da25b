"""The layer that gives logits. Importing this replaces vLLM's."""

import torch
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from vllm_plugin_lowbit.checkpoint.model_config import SUPPRESSED
from vllm_plugin_lowbit.serving.layers.embedding import LowbitEmbeddingMethod
from vllm_plugin_lowbit.serving.ownership import is_our_platform


@LogitsProcessor.register_oot
class LowbitLogitsProcessor(LogitsProcessor):
    suppressed: torch.Tensor | None = None

    def forward(
        self,
        lm_head: VocabParallelEmbedding,
        hidden_states: torch.Tensor,
        embedding_bias: torch.Tensor | None = None,
        skip_gather: bool = False,
    ) -> torch.Tensor | None:
        """The wrapper for adapters calls this with itself as `self`, so `super` would fail."""
        if embedding_bias is None:  # vLLM's Phi-MoE loads one, and never passes it.
            embedding_bias = getattr(lm_head, "bias", None)
        logits = LogitsProcessor.forward(self, lm_head, hidden_states, embedding_bias, skip_gather)
        suppressed = getattr(self, "base_layer", self).suppressed
        if logits is None or suppressed is None or skip_gather:
            return logits
        return logits.index_fill_(-1, suppressed.to(logits.device), -torch.inf)

    def _apply_head(
        self,
        lm_head: VocabParallelEmbedding,
        hidden_states: torch.Tensor,
        embedding_bias: torch.Tensor | None,
    ) -> torch.Tensor:
        """On a CPU they are fp32, since in 16 bits the likeliest tokens often tie."""
        dtype = torch.float32 if is_our_platform() else self.head_dtype or hidden_states.dtype
        if isinstance(lm_head.quant_method, LowbitEmbeddingMethod):  # It answers in the dtype of x.
            return lm_head.quant_method.apply(lm_head, hidden_states.to(dtype), embedding_bias)
        return super()._apply_head(lm_head, hidden_states, embedding_bias).to(dtype)


def suppress_tokens(model: torch.nn.Module, hf_config: object) -> None:
    """Those that a GGUF forbids. vLLM reads such a list for one family only."""
    if not (tokens := getattr(hf_config, SUPPRESSED, None)):
        return
    for layer in model.modules():
        if isinstance(layer, LowbitLogitsProcessor):
            layer.suppressed = torch.tensor(tokens, device=next(model.parameters()).device)
        elif isinstance(layer, LogitsProcessor):
            raise NotImplementedError(
                f"lowbit cannot apply {SUPPRESSED} in {type(layer).__name__}."
            )
