"""vLLM's scheduler, which times its steps, and in a server cuts prompts to fit `FairSteps`."""

import itertools
import time
from typing import Any, NamedTuple

from vllm.config import ModelConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from vllm_plugin_lowbit.serving.config import LowbitConfig
from vllm_plugin_lowbit.serving.cpu.attention import expansion
from vllm_plugin_lowbit.serving.cpu.scheduling.fair_steps import FairSteps
from vllm_plugin_lowbit.serving.cpu.speculation.step_cost import StepCost

# In a step, and for each of its experts. With fewer, reading the weights shows in the time.
FULL_SPEED_TOKENS, EXPERT_TOKENS = 1024, 256
NEXT_IN_LINE = 8


class Started(NamedTuple):
    time: float
    only_decodes: bool
    cost: float


class FairScheduler(Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        model, lowbit = self.vllm_config.model_config, self.vllm_config.quant_config
        self.decode_cost = StepCost()
        self._fair = FairSteps(model.get_hidden_size(), _full_speed_tokens(model))
        self._cuts_prompts = (
            isinstance(lowbit, LowbitConfig)
            and lowbit.is_served
            and self.scheduler_config.enable_chunked_prefill
            and not self.scheduler_config.long_prefill_token_threshold
        )
        self._started: dict[int, Started] = {}  # A pipeline has several steps under way.
        self._may_expand = expansion.may_expand(model)
        self._decoding = 0
        self._prompt_cost: float | None = None

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        decoding = {request.request_id for request in self.running if not request.is_prefill_chunk}
        self._decoding, self._prompt_cost = len(decoding), None
        start = time.perf_counter()
        output = super().schedule(*args, **kwargs)
        if scheduled := output.num_scheduled_tokens.keys():
            only_decodes = scheduled <= decoding
            cost = len(decoding) + (self._prompt_cost or 0)
            self._started[id(output)] = Started(start, only_decodes, cost)
        return output

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        if started := self._started.pop(id(scheduler_output), None):
            seconds = time.perf_counter() - started.time
            tokens = scheduler_output.total_num_scheduled_tokens
            if started.only_decodes:
                self.decode_cost.observe(tokens, seconds)
            else:
                self._fair.observe(started.cost, seconds)
        return outputs

    def _clip_prefill_chunk_end(
        self, request: Request, num_computed_tokens: int, num_new_tokens: int
    ) -> int:
        """This has the last word on a request's tokens in a step, whether it runs or waits."""
        tokens = self._cut(request, num_computed_tokens, num_new_tokens)
        return super()._clip_prefill_chunk_end(request, num_computed_tokens, tokens)

    def _reserve_prefill_lookahead(self, request: Request, *counts: int) -> int:
        """Its name in vLLM 0.35."""
        tokens = self._cut(request, *counts)
        return super()._reserve_prefill_lookahead(request, counts[0], tokens)  # type: ignore[misc]

    def _cut(self, request: Request, done: int, num_new_tokens: int) -> int:
        remaining = request.num_tokens - done
        if self._cuts_prompts and remaining > 1 and num_new_tokens:
            if self._prompt_cost is None:
                is_timed = self._decoding and self.decode_cost.is_known
                seconds = self.decode_cost.seconds(self._decoding)[0] if is_timed else None
                self._fair.begin(self._decoding, seconds, self._has_shorter_than(remaining))
            end = self._allowed_end(request, done, done + self._fair.share(done, remaining))
            num_new_tokens = min(num_new_tokens, end - done)
            self._prompt_cost = (self._prompt_cost or 0) + self._fair.cost(done, num_new_tokens)
        return num_new_tokens

    def _has_shorter_than(self, tokens: int) -> bool:
        has_place = len(self.running) < self.max_num_running_reqs
        others = (*self.running, *itertools.islice(self.waiting, NEXT_IN_LINE * has_place))
        return any(2 * (other.num_tokens - other.num_computed_tokens) < tokens for other in others)

    def _allowed_end(self, request: Request, start: int, end: int) -> int:
        if self._may_expand and end > start:
            expanded = range(*expansion.expanded_span(request.num_prompt_tokens))
            if (first := max(start, expanded.start)) < min(end, expanded.stop):
                end = max(end, min(first + expansion.FEWEST_TOKENS, expanded.stop))
        if self.need_mamba_block_aligned_split:  # A state is cached only where a step ends.
            boundary = end - end % self.cache_config.block_size
            end = boundary if boundary > start else end
        if request.has_encoder_inputs:
            end = max(end, start + 1)  # vLLM has set room aside for its images by now.
        if self.scheduler_config.disable_chunked_mm_input:
            for place in (feature.mm_position for feature in request.mm_features):
                if place.offset < end < place.offset + place.length:
                    return request.num_tokens  # vLLM has chosen an end that splits no image.
        return end


def _full_speed_tokens(model: ModelConfig) -> int:
    """An expert sees only its share of a step's tokens."""
    used = model.get_num_experts_per_tok() if model.is_moe else 0
    return max(FULL_SPEED_TOKENS, EXPERT_TOKENS * model.get_num_experts() // used if used else 0)
