"""Changes how vLLM's CPU runner ranks and chunks logprobs. Only our CPU worker installs it.

`torch.topk` orders equal logits by how many it is asked for, which is the most that any request in
the batch wants. And prompts are scored 1,024 rows at a time, which is gigabytes for a large
vocabulary. Both are module-level names with no setting. A stable top-k and a chunk sized in bytes
would let this go.
"""

import functools
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from vllm.v1.worker.cpu import logprob, sampler

# Enough for the head's product to be limited by arithmetic, and 19 MB at 152,000 tokens.
CHUNK_ROWS = 32


@functools.cache
def patch_cpu_logprobs() -> None:
    compute = logprob.compute_topk_scores

    @functools.wraps(compute)
    def compute_topk_scores(*args: Any, **kwargs: Any) -> Any:
        with _StableTopK():
            return compute(*args, **kwargs)

    logprob.compute_topk_scores = sampler.compute_topk_scores = compute_topk_scores
    logprob.CHUNK_SIZE = CHUNK_ROWS


class _StableTopK(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _stable_top_k(*args) if func is torch.topk else func(*args, **kwargs or {})


def _stable_top_k(logits: torch.Tensor, k: int) -> torch.return_types.topk:
    """Among equals, the lower id comes first. Only rows with a tie are sorted."""
    values, tokens = logits.topk(min(k + 1, logits.shape[1]))
    tied = (values[:, 1:] == values[:, :-1]).any(1)
    if tied.any():
        tokens[tied] = logits[tied].argsort(descending=True, stable=True)[:, : tokens.shape[1]]
    return torch.return_types.topk((values[:, :k], tokens[:, :k]))
