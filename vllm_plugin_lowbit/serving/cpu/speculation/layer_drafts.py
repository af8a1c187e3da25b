"""The scheduler's part of draft layers. They run in the workers, which have the hidden states."""

import time
from collections.abc import Callable, Sequence
from functools import partial

from vllm.v1.request import Request

from vllm_plugin_lowbit.serving.cpu.speculation import MOST_ASKED
from vllm_plugin_lowbit.serving.cpu.speculation.draft_head import Sampling
from vllm_plugin_lowbit.serving.cpu.speculation.guessing import AskModel
from vllm_plugin_lowbit.serving.cpu.speculation.step_cost import StepCost


class LayerDrafts:
    source = "draft_layers"

    def __init__(self, call_workers: Callable) -> None:
        self._call_workers, self._cost = call_workers, StepCost()

    def has_room(self, requests: int, length: int) -> bool:
        return requests <= MOST_ASKED

    def offer(self, request: Request) -> tuple[AskModel, float, float]:
        """As `DraftModel` does. The layers have always read all that the model has."""
        seconds = self._cost.seconds(1)[0] if self._cost.is_known else 0
        return partial(self._ask, request), seconds, 0

    def _ask(self, request: Request, tokens: Sequence[int]) -> tuple[int, float] | None:
        start, length = time.perf_counter(), request.num_tokens
        question = request.request_id, length, tokens[length:], Sampling.of(request.sampling_params)
        guess, *_ = self._call_workers("guess_with_layers", args=question)
        if guess and request.num_output_tokens > 1:  # A first guess also sorts through the prompt.
            self._cost.observe(1, time.perf_counter() - start)
        return guess
