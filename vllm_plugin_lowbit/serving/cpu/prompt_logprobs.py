"""Prompt logprobs for only the rows asked for. vLLM would score every token of the step."""

from collections.abc import Callable

import numpy as np
import torch
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.cpu import logprob
from vllm.v1.worker.cpu.input_batch import InputBatch


class LowbitPromptLogprobs(logprob.CPUPromptLogprobsWorker):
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
