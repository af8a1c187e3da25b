"""vLLM's scheduler, which also gives decoding requests their drafts."""

import copy
import random
from collections.abc import Callable
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.spec_decode.metrics import SpecDecodingStats

from vllm_plugin_lowbit.serving.config import LowbitConfig
from vllm_plugin_lowbit.serving.cpu.scheduling.reusing_scheduler import ReusingScheduler
from vllm_plugin_lowbit.serving.cpu.speculation import MOST_DEPTH, metrics
from vllm_plugin_lowbit.serving.cpu.speculation.draft_model import DraftModel
from vllm_plugin_lowbit.serving.cpu.speculation.draft_network import DraftNetwork
from vllm_plugin_lowbit.serving.cpu.speculation.layer_drafts import LayerDrafts
from vllm_plugin_lowbit.serving.cpu.speculation.limit import most_drafts, with_draft_limit
from vllm_plugin_lowbit.serving.cpu.speculation.speculator import Speculator
from vllm_plugin_lowbit.serving.seams import Process, install


class LowbitScheduler(ReusingScheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        install(Process.SCHEDULER)
        super().__init__(*args, **kwargs)
        config = self.vllm_config
        self._most_drafts = most_drafts(config)
        self.structured_output_manager.vllm_config = with_draft_limit(config)
        vocabulary = config.model_config.get_vocab_size()
        self.speculator = Speculator(vocabulary, self.decode_cost)
        if isinstance(lowbit := config.quant_config, LowbitConfig) and lowbit.draft:
            network = DraftNetwork(
                lowbit.draft, self.max_model_len, vocabulary, lowbit.usual_tokens
            )
            self.speculator.model = DraftModel(network)
        self._seeds = random.Random(config.model_config.seed)
        self._runner_verifies = False

    def meet_workers(self, call_workers: Callable) -> None:
        super().meet_workers(call_workers)
        layers = getattr(self.vllm_config.quant_config, "draft_layers", None)
        if layers and all(call_workers("has_draft_layers")):
            self.speculator.model = LayerDrafts(call_workers)
            if not layers.is_assistant:
                self.num_lookahead_tokens = MOST_DEPTH  # Room for the keys of its guesses.

    def add_request(self, request: Request) -> None:
        params = request.sampling_params
        if self.speculator.model and params and params.seed is None:
            # A guess needs the sampler's noise, so the sampler may not choose it.
            request.sampling_params = copy.copy(params)
            request.sampling_params.seed = self._seeds.getrandbits(63)
        super().add_request(request)

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        may_draft = self._runner_verifies and not any(r.is_prefill_chunk for r in self.running)
        if may_draft and self.running and self.speculator.wants_to_look(len(self.running)):
            self._give_drafts()
        return super().schedule(*args, **kwargs)

    def _give_drafts(self) -> None:
        drafting = (request for request in self.running if not request.resumable)
        limits = {request: self._draft_limit(request) for request in drafting}
        room = self.max_num_scheduled_tokens - len(self.running)
        drafts = self.speculator.propose(limits, len(self.running), room)
        for request in limits:
            tokens = drafts.get(request, [])
            if self._keeps_turns and (params := request.sampling_params):
                # A state that has passed the answer's end would be of no use to the next turn.
                ends = [i for i, token in enumerate(tokens) if token in params.all_stop_token_ids]
                tokens = tokens[: ends[0]] if ends else tokens
            if tokens:
                tokens = self.structured_output_manager.trim_spec_tokens(request, tokens)
            request.spec_token_ids = tokens

    def _draft_limit(self, request: Request) -> int:
        """The step also gives a token after the drafts."""
        left = request.max_tokens - request.num_output_tokens
        left = min(left, self.max_model_len - request.num_tokens)
        if self.has_mamba_layers and self.cache_config.enable_prefix_caching:
            # A state is cached where a block ends, so a step must not pass that.
            block: Any = self.cache_config.mamba_block_size
            block = self.hash_block_size if self.mamba_partial_cache_hit else block
            left = min(left, block - request.num_computed_tokens % block)
        return max(0, min(left - 1, self._most_drafts))

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        # Only the runner knows whether its model can speculate. If so, it counts drafts.
        self._runner_verifies |= model_runner_output.num_drafted_tokens_per_req is not None
        counts = self._count_by_source(scheduler_output, model_runner_output)
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        stats = (output.scheduler_stats for output in outputs.values())
        if counts and (first := next(filter(None, stats), None)):
            metrics.send(first, counts)
        return outputs

    def _count_by_source(self, step: SchedulerOutput, output: ModelRunnerOutput) -> metrics.Counts:
        counts: metrics.Counts = {}
        for name, drafts in step.scheduled_spec_decode_tokens.items():
            kept = len(output.sampled_token_ids[output.req_ids.index(name)]) - 1
            for place, source in enumerate(self.speculator.sources.get(name, ())[: len(drafts)]):
                figures = counts.setdefault(source, [0, 0])
                figures[0] += 1
                figures[1] += place < kept
        return counts

    def make_spec_decoding_stats(
        self, spec_decoding_stats: SpecDecodingStats | None, *args: Any, **kwargs: Any
    ) -> SpecDecodingStats | None:
        stats = spec_decoding_stats or SpecDecodingStats.new(self._most_drafts)
        return super().make_spec_decoding_stats(stats, *args, **kwargs)

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        self.speculator.forget(request)
        return super()._free_request(request, *args, **kwargs)

    def shutdown(self) -> None:
        self.speculator.model = None
        super().shutdown()
