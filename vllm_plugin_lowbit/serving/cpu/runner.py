"""vLLM's CPU model runner, with the step plan."""

import time
from collections import Counter
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.sequence import IntermediateTensors
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.cpu.input_batch import InputBatch
from vllm.v1.worker.cpu.sampler import CPUSampler
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner

from vllm_plugin_lowbit.serving.cpu import logits  # noqa: F401  # It registers its layer.
from vllm_plugin_lowbit.serving.cpu.planning.planned_forward import PlannedForward
from vllm_plugin_lowbit.serving.cpu.prompt_logprobs import LowbitPromptLogprobs
from vllm_plugin_lowbit.serving.cpu.sampler import LowbitSampler
from vllm_plugin_lowbit.serving.patches.cache_memory import HugePageZeros
from vllm_plugin_lowbit.serving.patches.cpu_logprobs import patch_cpu_logprobs
from vllm_plugin_lowbit.serving.patches.model_call import call_instead_of_model
from vllm_plugin_lowbit.step_plan import PLAN_FAILURES, UnplannableError

logger = init_logger("vllm.lowbit")


class LowbitRunner(StandaloneCPUModelRunner):
    planned: PlannedForward | None = None

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        if type(self.sampler) is CPUSampler:
            self.sampler = LowbitSampler(self.sampler)
        if self.prompt_logprobs_worker is not None:
            self.prompt_logprobs_worker = LowbitPromptLogprobs(
                self.max_num_reqs, self.device, self.model_config.logprobs_mode
            )
        patch_cpu_logprobs()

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
            self.planned = PlannedForward(self)
        except UnplannableError as reason:
            logger.info("lowbit: this model runs without a step plan, because %s.", reason)
            return
        except PLAN_FAILURES as error:  # If the model itself is at fault, its first step says so.
            logger.warning("lowbit: this model runs without a step plan, which failed: %s", error)
            return
        call_instead_of_model(self, self._forward)
        calls = Counter(self.planned.plan.host_calls)
        logger.info(
            "lowbit: the step plan took %.1f s to make. It leaves %s to PyTorch.",
            time.perf_counter() - start,
            ", ".join(f"{count} x {name}" for name, count in calls.items()) or "nothing",
        )

    def _forward(self, batch: InputBatch, **arguments: Any) -> torch.Tensor | IntermediateTensors:
        assert self.planned is not None
        if self._may_have_media(batch):
            return self.planned.eager(**arguments)
        skips = batch.num_tokens > batch.num_reqs and not self._reads_every_token(batch)
        return self.planned(arguments, wanted=batch.logits_indices if skips else None)

    def _may_have_media(self, batch: InputBatch) -> bool:
        """Some models pass images or sound on through attributes, which a text trial never sets."""
        if not (self.supports_mm_inputs and batch.has_prefill):
            return False
        cache = self.encoder_cache  # None on a pipeline's later ranks.
        return cache is None or any(cache.mm_features.get(request) for request in batch.req_ids)

    def _reads_every_token(self, batch: InputBatch) -> bool:
        scorer = self.prompt_logprobs_worker  # None where a later rank or a pooler takes them.
        return scorer is None or bool(
            scorer.token_id_scores or scorer.uses_prompt_logprobs[batch.idx_mapping_np].any()
        )

    def shutdown(self) -> None:
        self.planned = None
        super().shutdown()
