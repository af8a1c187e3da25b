"""vLLM's scheduler, with more to reuse: prompts on disk, and a hybrid model's last turn."""

from collections.abc import Callable
from functools import partial
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.request import Request

from vllm_plugin_lowbit.serving.config import lowbit_config
from vllm_plugin_lowbit.serving.cpu.prompt_cache.index import PromptIndex, key_by_pixels
from vllm_plugin_lowbit.serving.cpu.scheduling import turn_states
from vllm_plugin_lowbit.serving.cpu.scheduling.fair_scheduler import FairScheduler


class ReusingScheduler(FairScheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._stored: PromptIndex | None = None
        self._keeps_turns = self.mamba_shared_prefix_checkpoint and self.hash_block_size == 1
        if self._keeps_turns:
            self.mamba_partial_cache_hit = False  # Or a prompt's last token would take a step.

    def meet_workers(self, call_workers: Callable) -> None:
        if folder := lowbit_config(self.vllm_config).options.prompt_cache:
            self._stored = PromptIndex(folder, self.kv_cache_manager.block_pool, call_workers)

    def add_request(self, request: Request) -> None:
        if self._stored:
            key_by_pixels(request)
        super().add_request(request)

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        output = super().schedule(*args, **kwargs)
        if self._stored:
            self._stored.rescue_unwritten()
        return output

    def _get_local_prefix_cache_hit(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        look_up = partial(super()._get_local_prefix_cache_hit, request, *args, **kwargs)
        if self._stored:
            self._stored.restore(request, lambda: look_up()[0])
        return look_up()

    def _mamba_block_aligned_split(
        self,
        request: Request,
        num_new_tokens: int,
        num_new_local_computed_tokens: int = 0,
        num_external_computed_tokens: int = 0,
    ) -> int:
        found = num_new_local_computed_tokens, num_external_computed_tokens
        if self._keeps_turns:
            done = request.num_computed_tokens + sum(found)
            turn_states.ask_for_state(request, done, self.cache_config.block_size)
        return super()._mamba_block_aligned_split(request, num_new_tokens, *found)

    def update_from_output(self, *args: Any, **kwargs: Any) -> dict[int, EngineCoreOutputs]:
        outputs = super().update_from_output(*args, **kwargs)
        if self._stored:
            self._stored.save_new_blocks()
        return outputs

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        if self._keeps_turns:
            turn_states.keep_last_state(self.kv_cache_manager, request)
        if self._stored:
            self._stored.note_use(self.kv_cache_manager.get_blocks(request.request_id))
        return super()._free_request(request, *args, **kwargs)
