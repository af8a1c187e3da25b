"""Logprobs in a stable order, and of a prompt only for the rows asked for."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.cpu import logprob
from vllm.v1.worker.cpu.input_batch import InputBatch

# The rows of a prompt that are scored at once. vLLM's 1,024 take gigabytes for a large vocabulary.
# These are enough for the head's product to be limited by arithmetic, and 19 MB at 152,000 tokens.
CHUNK_SIZE = 32


class StableTopK(TorchFunctionMode):
    """`torch.topk` orders equals by how many it is asked for, which depends on the batch."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _stable_top_k(*args) if func is torch.topk else func(*args, **kwargs or {})


def _stable_top_k(logits: torch.Tensor, k: int) -> torch.return_types.topk:
    """Among equals, the lower id comes first. Only rows with a tie are sorted."""
    values, tokens = logits.topk(min(k + 1, logits.shape[1]))
    tied = (values[:, 1:] == values[:, :-1]).any(1)
    if tied.any():
        tokens[tied] = logits[tied].argsort(descending=True, stable=True)[:, : tokens.shape[1]]
    return torch.return_types.topk((values[:, :k], tokens[:, :k]))


class LowbitPromptLogprobs(logprob.CPUPromptLogprobsWorker):
    """vLLM's would score every token of the step."""

    def compute_prompt_logprobs(
        self,
        logits_fn: Callable[[torch.Tensor], torch.Tensor],
        hidden_states: torch.Tensor,
        input_batch: InputBatch,
        all_token_ids: torch.Tensor,
        num_computed_tokens: torch.Tensor,
        prompt_lens: np.ndarray,
    ) -> dict[str, LogprobsTensors]:
        finished = {}
        for place in np.flatnonzero(self.uses_prompt_logprobs[input_batch.idx_mapping_np]).tolist():
            name, slot = input_batch.req_ids[place], input_batch.idx_mapping_np[place]
            length = int(prompt_lens[slot])
            done = int(input_batch.num_computed_prefill_tokens_np[place])
            # A request that resumes with some of its answer has had its prompt scored already.
            if done >= length or length < input_batch.prefill_len_np[place]:
                continue
            end = done + int(input_batch.num_scheduled_tokens[place])
            first, stop = max(done, int(self.prompt_logprob_start[slot])), min(end, length - 1)
            parts = self.in_progress_prompt_logprobs[name]
            if first < stop:
                shift = int(input_batch.query_start_loc_np[place]) - done
                with StableTopK():
                    scores = logprob.compute_prompt_logprobs_with_chunking(
                        all_token_ids[slot, first + 1 : stop + 1],
                        hidden_states[first + shift : stop + shift],
                        logits_fn,
                        int(self.num_prompt_logprobs[slot]),
                        self.logprobs_mode,
                    )
                parts.append(LogprobsTensors(*scores))
            if end >= length and parts:
                finished[name] = LogprobsTensors.cat(parts)
                parts.clear()
        return finished
