"""Wraps a model's `compute_logits`, so that it never gives the tokens that a GGUF file forbids.

vLLM applies such a list only in Gemma 4 with its towers, and its CPU runner takes no logits
processor. This can go when vLLM reads `suppress_tokens` for every model.
"""

from typing import Any

import torch

from vllm_plugin_lowbit.checkpoint.model_config import SUPPRESSED


def suppress_tokens(model: Any, hf_config: object) -> None:
    if not (tokens := getattr(hf_config, SUPPRESSED, None)) or not hasattr(model, "compute_logits"):
        return
    compute = model.compute_logits
    ids = torch.tensor(tokens, device=next(model.parameters()).device)

    def compute_logits(*args: Any, **kwargs: Any) -> torch.Tensor | None:
        logits = compute(*args, **kwargs)  # None on a rank that does not sample.
        return None if logits is None else logits.index_fill_(-1, ids.to(logits.device), -torch.inf)

    model.compute_logits = compute_logits
