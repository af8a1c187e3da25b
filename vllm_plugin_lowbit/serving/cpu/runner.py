"""vLLM's CPU model runner, with the step plan."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from vllm.forward_context import set_forward_context
from vllm.logger import init_logger
from vllm.model_executor.models.interfaces import requires_raw_input_tokens
from vllm.v1.worker.cpu.attn_utils import build_slot_mappings_by_layer
from vllm.v1.worker.cpu.input_batch import InputBatch
from vllm.v1.worker.cpu.sampler import CPUSampler
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner

from vllm_plugin_lowbit.serving.cpu import logits  # noqa: F401  # It registers its layer.
from vllm_plugin_lowbit.serving.cpu.planning.planned_forward import (
    PLAN_FAILURES,
    TRIAL_TOKENS,
    PlannedForward,
)
from vllm_plugin_lowbit.serving.cpu.prompt_logprobs import LowbitPromptLogprobs
from vllm_plugin_lowbit.serving.cpu.sampler import LowbitSampler
from vllm_plugin_lowbit.serving.patches.cache_memory import HugePageZeros
from vllm_plugin_lowbit.serving.patches.cpu_logprobs import patch_cpu_logprobs
from vllm_plugin_lowbit.step_plan.cells import UnplannableError

logger = init_logger("vllm.lowbit")


class LowbitRunner(StandaloneCPUModelRunner):
    planned: PlannedForward | None = None

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        if type(self.sampler) is CPUSampler:
            self.sampler.__class__ = LowbitSampler
        if self.prompt_logprobs_worker is not None:
            self.prompt_logprobs_worker = LowbitPromptLogprobs(
                self.max_num_reqs, self.device, self.model_config.logprobs_mode
            )
        patch_cpu_logprobs()

    def initialize_kv_cache(self, kv_cache_config: Any, *args: Any, **kwargs: Any) -> None:
        kwargs["kv_cache_allocation_context"] = HugePageZeros()
        super().initialize_kv_cache(kv_cache_config, *args, **kwargs)

    @torch.inference_mode()
    def make_plan(self) -> None:
        """Leaves the model as it is if it cannot have one. The KV cache must be unused."""
        start = time.perf_counter()
        try:
            self._check_plannable()
            (adapters,) = self._adapter_wrappers() or [None]
            self.planned = PlannedForward(
                self.model, self._trial, self.max_num_tokens, adapters, self._computes_with_ids()
            )
        except UnplannableError as reason:
            logger.info("lowbit: this model runs without a step plan, because %s.", reason)
            return
        except PLAN_FAILURES as error:  # If the model itself is at fault, its first step says so.
            logger.warning("lowbit: this model runs without a step plan, which failed: %s", error)
            return
        self.model.forward = self.planned
        calls = Counter(self.planned.plan.host_calls)
        logger.info(
            "lowbit: the step plan took %.1f s to make. It leaves %s to PyTorch.",
            time.perf_counter() - start,
            ", ".join(f"{count} x {name}" for name, count in calls.items()) or "nothing",
        )

    def prepare_inputs(self, *args: Any, **kwargs: Any) -> InputBatch:
        batch = super().prepare_inputs(*args, **kwargs)
        if self.planned is not None:
            skips = batch.num_tokens > batch.num_reqs and not self._reads_every_token(batch)
            self.planned.wanted = batch.logits_indices if skips else None
            self.planned.is_suspended = self._may_have_media(batch)
        return batch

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

    def _computes_with_ids(self) -> bool:
        """An embedding that is split or adapted does integer arithmetic, which a plan cannot."""
        adapts = self.lora_config is not None and self.lora_config.enable_embedding_modules
        return adapts or self.parallel_config.tensor_parallel_size > 1

    def _adapter_wrappers(self) -> list[Any]:
        manager: Any = getattr(self.model, "lora_manager", None)
        return [] if manager is None else list(manager.punica_wrapper_mapping.values())

    def _check_plannable(self) -> None:
        longest_step = min(self.max_model_len, self.max_num_tokens)
        obstacles = {
            "--enforce-eager is set": self.model_config.enforce_eager,
            "its towers have adapters of their own": len(self._adapter_wrappers()) > 1,
            "it is split for data parallel": self.dp_size > 1,
            "it has an encoder, or no KV cache": self.is_encoder_decoder or not self.kv_caches,
            "its steps are very short": longest_step < max(TRIAL_TOKENS),
            "its KV cache is very small": self.kv_cache_config.num_blocks <= len(self.attn_groups),
        }
        for obstacle, present in obstacles.items():
            if present:
                raise UnplannableError(obstacle)

    @contextlib.contextmanager
    def _trial(self, tokens: int) -> Iterator[dict[str, Any]]:
        """A made-up prompt, set up as `execute_model` does."""
        buffers = type(self.input_buffers)(
            max_num_reqs=1, max_num_tokens=tokens, device=self.device
        )
        batch = InputBatch.make_dummy(1, tokens, buffers, is_padding=False)
        batch.input_ids.random_(self.vocab_size, generator=torch.Generator().manual_seed(tokens))
        batch.positions.copy_(torch.arange(tokens))
        if self.lora_config is not None:
            self._set_active_loras((0,), (0,) * tokens, set())
        # Groups may share memory, so each takes a block of its own. Block 0 stands for no block.
        blocks = torch.arange(1, len(self.kernel_block_sizes) + 1)
        tables = tuple(blocks.int().view(-1, 1, 1))
        slots = (blocks * torch.tensor(self.kernel_block_sizes))[:, None] + batch.positions
        metadata = self.model_state.prepare_attn(
            batch, tables, slots, self.attn_groups, self.kv_cache_config
        )
        slots_by_layer = build_slot_mappings_by_layer(slots, self.kv_cache_config)
        with set_forward_context(metadata, self.vllm_config, tokens, slot_mapping=slots_by_layer):
            yield self._trial_arguments(batch)

    def _trial_arguments(self, batch: InputBatch) -> dict[str, Any]:
        arguments: dict[str, Any] = dict.fromkeys(
            ["input_ids", "inputs_embeds", "intermediate_tensors"]
        )
        tokens, first = batch.num_tokens, self.is_first_pp_rank
        model: Any = self.model
        if not first:
            empty = model.make_empty_intermediate_tensors(tokens, self.dtype, self.device)
            arguments["intermediate_tensors"] = empty
            for tensor in empty.tensors.values():
                tensor.normal_(generator=torch.Generator().manual_seed(tokens))
        elif self.uses_inputs_embeds:
            arguments["inputs_embeds"] = model.embed_input_ids(batch.input_ids)
        if requires_raw_input_tokens(self.model) or (first and not self.uses_inputs_embeds):
            arguments["input_ids"] = batch.input_ids
        positions = self.model_state.prepare_dummy_inputs(1, tokens).get(
            "positions", batch.positions
        )
        return arguments | {"positions": batch.positions.expand_as(positions).contiguous()}
