"""vLLM's CPU sampler, with drafts, and with top-k and top-p that do not sort the vocabulary."""

from typing import Any

import numpy as np
import torch
from vllm.sampling_params import SamplingParams
from vllm.v1.worker.cpu.gumbel import gumbel_sample
from vllm.v1.worker.cpu.input_batch import InputBatch, post_update
from vllm.v1.worker.cpu.sampler import CPUSampler, SamplerOutput

from vllm_plugin_lowbit.serving.cpu.speculation.verification import sample_while_right


class LowbitSampler(CPUSampler):
    def __init__(self, built: CPUSampler) -> None:
        """Takes over the state of the sampler that vLLM's runner has set up."""
        vars(self).update(vars(built))
        self._is_plain = np.zeros_like(self.needs_logits_processing)

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> None:
        """A plain request wants only its tokens, and sets at most temperature, top-k and top-p."""
        super().add_request(req_idx, sampling_params)
        # Each says whether the request uses it, and adding a request again changes nothing.
        stages: Any = self.thinking_budget_state, *self.logits_processors
        self._is_plain[req_idx] = not (
            any(stage.add_request(req_idx, sampling_params) for stage in stages)
            or sampling_params.min_p
            or self.get_logprobs_dims(np.array([req_idx]))
            or self.compute_nans
            or self.trace_replay_state
            or self.return_sampling_mask
        )

    def __call__(self, logits: torch.Tensor, input_batch: InputBatch) -> SamplerOutput:
        if len(logits) == input_batch.num_reqs:
            return self._sample_one_each(logits, input_batch)
        return sample_while_right(logits, input_batch, self._sample_one_each, self._keep)

    def _sample_one_each(self, logits: torch.Tensor, batch: InputBatch) -> SamplerOutput:
        """vLLM's way makes a dozen PyTorch calls, each slow once weights have filled the caches."""
        requests, states = batch.idx_mapping_np, self.sampling_states
        if logits.dtype != torch.float32 or not self._is_plain[requests].all():
            return super().__call__(logits, batch)
        temperatures = states.temperature_np[requests, None]
        if temperatures.any():
            values = logits.numpy()
            with np.errstate(all="ignore"):
                values /= temperatures + (temperatures == 0)
            top_k, top_p = states.top_k_np[requests], states.top_p_np[requests]
            torch.ops.lowbit.keep_top_.default(logits, *map(torch.from_numpy, (top_k, top_p)))
        positions = torch.from_numpy(batch.positions.numpy()[batch.logits_indices.numpy()])
        draws = states.temperature, states.seeds, positions
        tokens = gumbel_sample(logits, batch.idx_mapping, *draws, False, False)
        is_past_prompt = batch.seq_lens.numpy() >= self.req_states.prefill_len.numpy()[requests]
        sampled = is_past_prompt.astype(np.int32)
        rejected = torch.from_numpy(np.zeros_like(sampled))
        return SamplerOutput(tokens.view(-1, 1), None, None, torch.from_numpy(sampled), rejected)

    def _keep(self, requests: torch.Tensor, tokens: torch.Tensor) -> None:
        states, ones = self.req_states, torch.ones_like(tokens)
        post_update(
            idx_mapping=requests,
            num_computed_tokens=states.num_computed_tokens,
            last_sampled_tokens=states.last_sampled_tokens,
            output_bin_counts=self.penalties_state.output_bin_counts,
            sampled_tokens=tokens[:, None],
            num_sampled=ones,
            num_rejected=torch.zeros_like(ones),
            query_start_loc=None,
            all_token_ids=states.all_token_ids,
            total_len=states.total_len,
        )

    def _sample_random(
        self,
        processed_logits: torch.Tensor,
        expanded_idx_mapping: torch.Tensor,
        idx_mapping_np: np.ndarray,
        pos: torch.Tensor,
        top_k: torch.Tensor | None,
        top_p: torch.Tensor | None,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if top_k is not None or top_p is not None:
            processed_logits = processed_logits.float()
            torch.ops.lowbit.keep_top_.default(processed_logits, top_k, top_p)
        rows = expanded_idx_mapping, idx_mapping_np, pos
        return super()._sample_random(processed_logits, *rows, None, None, *args, **kwargs)
