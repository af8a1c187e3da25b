"""vLLM's CPU model runner, with the step plan and with drafts."""

import contextlib
import time
from collections import Counter
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from vllm.forward_context import get_forward_context
from vllm.sequence import IntermediateTensors
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.cpu.input_batch import BatchReqState, InputBatch
from vllm.v1.worker.cpu.model_states.mamba_hybrid import MambaHybridModelState
from vllm.v1.worker.cpu.sampler import CPUSampler, SamplerOutput
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner

from vllm_plugin_lowbit.kernels.cpu.memory import allocate
from vllm_plugin_lowbit.serving.config import lowbit_config
from vllm_plugin_lowbit.serving.cpu.attention.caches import Cache, Step, caches_of
from vllm_plugin_lowbit.serving.cpu.attention.recurrent import HybridState
from vllm_plugin_lowbit.serving.cpu.planning.planned_encoder import PlannedEncoder, encoder_layers
from vllm_plugin_lowbit.serving.cpu.planning.planned_forward import PlannedForward
from vllm_plugin_lowbit.serving.cpu.pooling import pool_one_by_one
from vllm_plugin_lowbit.serving.cpu.sampling.logprobs import LowbitPromptLogprobs, StableTopK
from vllm_plugin_lowbit.serving.cpu.sampling.sampler import LowbitSampler
from vllm_plugin_lowbit.serving.cpu.shared_experts import fuse_shared_experts
from vllm_plugin_lowbit.serving.cpu.speculation import verification
from vllm_plugin_lowbit.serving.cpu.speculation.layer_loading import load_layers, planned_layers
from vllm_plugin_lowbit.serving.cpu.speculation.layer_runner import LayerRunner
from vllm_plugin_lowbit.serving.cpu.speculation.limit import most_drafts, obstacle_to_speculation
from vllm_plugin_lowbit.serving.log_lines import logger
from vllm_plugin_lowbit.serving.server.brief_log import is_brief
from vllm_plugin_lowbit.step_plan import PLAN_FAILURES, UnplannableError


class LowbitRunner(StandaloneCPUModelRunner):
    planned: PlannedForward | None = None
    verifies_drafts = False
    layers: LayerRunner | None = None  # Those that draft.
    _batch: InputBatch | None = None  # From its preparation until the model is called.
    _caches: dict[str, Cache]
    _attention_steps: Any = None  # What each layer was given in the last step.

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        if type(self.sampler) is CPUSampler:
            self.sampler = LowbitSampler(self.sampler)
        if type(self.model_state) is MambaHybridModelState:
            self.model_state = HybridState(self.model_state)
        if self.prompt_logprobs_worker is not None:
            self.prompt_logprobs_worker = LowbitPromptLogprobs(
                self.max_num_reqs, self.device, self.model_config.logprobs_mode
            )
        if self.pooling_runner is not None:
            pool_one_by_one(self.pooling_runner.model.pooler)
        if self.supports_mm_inputs:
            self._prepare_towers()
        fuse_shared_experts(self.model)
        self._caches = caches_of(self.vllm_config)
        self.layers = load_layers(self)

    def _prepare_towers(self) -> None:
        from vllm_plugin_lowbit.serving.cpu import towers
        from vllm_plugin_lowbit.serving.models import gemma4

        gemma4.run_tower_without_padding(self.model, towers.within_images)
        if not self.model_config.enforce_eager:
            towers.plan_towers(self.model)

    def initialize_kv_cache(
        self, kv_cache_config: KVCacheConfig, *args: Any, **kwargs: Any
    ) -> None:
        kwargs["kv_cache_allocation_context"] = HugePageZeros()
        super().initialize_kv_cache(kv_cache_config, *args, **kwargs)

    @torch.inference_mode()
    def make_plan(self) -> None:
        """Leaves the model as it is if it cannot have one. The KV cache must be unused."""
        start = time.perf_counter()
        try:
            if encoder_layers(self.model):
                plan = PlannedEncoder(self).plan
            else:
                self.planned = PlannedForward(self)
                plan = self.planned.plan
        except UnplannableError as reason:
            logger.info("lowbit: this model runs without a step plan, because %s.", reason)
            return
        except PLAN_FAILURES as error:  # If the model itself is at fault, its first step says so.
            logger.warning("lowbit: this model runs without a step plan, which failed: %s", error)
            return
        if self.planned:
            # It must be a method: vLLM would cache any other callable, and with it the model.
            self.model.forward = self._forward
        calls = Counter(plan.host_calls)
        log = logger.debug if is_brief() else logger.info
        log(
            "lowbit: the step plan took %.1f s to make. It leaves %s to PyTorch.",
            time.perf_counter() - start,
            ", ".join(f"{count} x {name}" for name, count in calls.items()) or "nothing",
        )

    def allow_drafts(self) -> None:
        """Call it once the plan is made."""
        if not (most := most_drafts(self.vllm_config)):
            return
        host_calls = self.planned.plan.host_calls if self.planned else None
        if obstacle := obstacle_to_speculation(self.vllm_config, host_calls):
            if lowbit_config(self.vllm_config).needs_drafts:
                raise ValueError(f"lowbit cannot use the draft model, because {obstacle}.")
            logger.info("lowbit: speculation is off, because %s.", obstacle)
            self.layers = None
        else:
            self.verifies_drafts = True
            self.layers = planned_layers(self.layers, self.vllm_config)
        if self.structured_outputs_worker is not None:
            self.structured_outputs_worker.mask_stride = most + 1

    def prepare_inputs(
        self, scheduler_output: SchedulerOutput, batch_req_state: BatchReqState
    ) -> InputBatch:
        batch = super().prepare_inputs(scheduler_output, batch_req_state)
        if drafts := scheduler_output.scheduled_spec_decode_tokens:
            verification.add_drafts(batch, drafts, self.req_states)
        prompt_lengths = self.req_states.prompt_len_np[batch.idx_mapping_np]
        step = Step(prompt_lengths, verification.draft_counts(batch))
        for cache in self._caches.values():
            cache.begin_step(step)
        self._batch = batch
        return batch

    def sample(
        self,
        hidden_states: torch.Tensor,
        input_batch: InputBatch,
        grammar_output: GrammarOutput | None,
    ) -> tuple[SamplerOutput, torch.Tensor, torch.Tensor]:
        assert self.sampler is not None
        lists_logprobs = self.sampler.get_logprobs_dims(input_batch.idx_mapping_np)
        with StableTopK() if lists_logprobs else contextlib.nullcontext():
            output, sampled, rejected = super().sample(hidden_states, input_batch, grammar_output)
        if len(input_batch.logits_indices) > input_batch.num_reqs:  # It had drafts.
            steps = self._attention_steps
            verification.keep_right_drafts(self._caches, input_batch, rejected.numpy(), steps)
        return output, sampled, rejected

    def postprocess_sampled(
        self,
        idx_mapping: torch.Tensor,
        sampled_tokens: torch.Tensor,
        num_sampled: torch.Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if sampled_tokens.shape[1] > 1:  # The sampler has kept all but each request's last token.
            sampled_tokens = sampled_tokens.gather(1, (num_sampled[:, None] - 1).clamp(0).long())
            num_sampled = num_sampled.clamp(max=1)
        super().postprocess_sampled(idx_mapping, sampled_tokens, num_sampled, *args, **kwargs)

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> ModelRunnerOutput | None:
        state, output = self.execute_model_state, super().sample_tokens(grammar_output)
        if self.verifies_drafts and state and output:
            counts = verification.draft_counts(state.input_batch).tolist()
            output.num_drafted_tokens_per_req = output.num_verified_tokens_per_req = counts
            if self.layers and state.hidden_states is not None:
                with torch.inference_mode():
                    sampled = output.sampled_token_ids
                    self.layers.note_step(state.input_batch, state.hidden_states, sampled)
        return output

    def _remove_request(self, req_id: str) -> bool:
        if self.layers:
            self.layers.forget(req_id)
        return super()._remove_request(req_id)

    def _forward(self, **arguments: Any) -> torch.Tensor | IntermediateTensors:
        assert self.planned is not None
        batch, self._batch = self._batch, None
        if batch is None:  # A dummy run.
            return self.planned(arguments, wanted=None)
        self._attention_steps = get_forward_context().attn_metadata
        if not self.planned.takes_images and self._may_have_media(batch):
            return self.planned.eager(**arguments)
        skips = batch.num_tokens > len(batch.logits_indices) and not self._reads_every_token(batch)
        return self.planned(arguments, wanted=batch.logits_indices if skips else None)

    def _may_have_media(self, batch: InputBatch) -> bool:
        if not (self.supports_mm_inputs and batch.has_prefill):
            return False
        cache = self.encoder_cache  # None on a pipeline's later ranks.
        return cache is None or any(cache.mm_features.get(request) for request in batch.req_ids)

    def _reads_every_token(self, batch: InputBatch) -> bool:
        if self.layers and self.layers.network.has_own_cache:
            return True
        scorer = self.prompt_logprobs_worker  # None where a later rank or a pooler takes them.
        return scorer is None or bool(
            scorer.token_id_scores or scorer.uses_prompt_logprobs[batch.idx_mapping_np].any()
        )

    def shutdown(self) -> None:
        self.planned, self.layers, self._caches = None, None, {}
        super().shutdown()


class HugePageZeros(TorchFunctionMode):
    """Makes vLLM's zeroed buffers of huge pages, which cost nothing until they are used."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_buffer = func is torch.zeros and kwargs.get("dtype") == torch.int8 and len(args) == 1
        if is_buffer and isinstance(args[0], int) and args[0] > 0:
            return allocate(args[0]).view(torch.int8)
        return func(*args, **kwargs)
