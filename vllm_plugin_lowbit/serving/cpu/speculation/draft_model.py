"""A small model that guesses the served one's tokens, with a plan and a KV cache of its own.

It lives beside the scheduler, so it is whole even where the served model is split among ranks.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from operator import eq

import torch
from vllm.v1.request import Request

from vllm_plugin_lowbit.serving.cpu.speculation.draft_head import Rows, Sampling
from vllm_plugin_lowbit.serving.cpu.speculation.draft_network import (
    MOST_TOKENS,
    SLOTS,
    DraftNetwork,
)
from vllm_plugin_lowbit.serving.cpu.speculation.guessing import AskModel
from vllm_plugin_lowbit.serving.cpu.speculation.step_cost import StepCost


@dataclass
class Slot:
    """One sequence of the cache. It outlives its request, for a conversation's next turn."""

    number: int
    own_rows: Rows  # Of the head.
    tokens: list[int] = field(default_factory=list)
    owner: Request | None = None
    agreed: int = 0  # So many of its first tokens are known to be the owner's.


class DraftModel:
    source = "draft_model"

    def __init__(self, network: DraftNetwork) -> None:
        self._network, self._cost = network, StepCost()
        # The last was used last.
        self._slots = [Slot(number, network.head.no_rows()) for number in range(SLOTS)]

    def has_room(self, requests: int, length: int) -> bool:
        return requests <= SLOTS and length <= self._network.context

    def offer(self, request: Request) -> tuple[AskModel, float, float]:
        """How to ask for a token, the seconds that takes, and those to read what it has missed."""
        slot = self._slot_for(request)
        ask = partial(self._ask, slot, request)
        if not self._cost.is_known:
            return ask, 0, 0
        chunks, rest = divmod(request.num_tokens - slot.agreed - 1, MOST_TOKENS)
        one, last, whole = (self._cost.seconds(size)[0] for size in (1, rest + 1, MOST_TOKENS))
        return ask, one, max(0, chunks * whole + last - one)

    def _slot_for(self, request: Request) -> Slot:
        slot = next((each for each in self._slots if each.owner is request), None)
        if slot is None:
            tokens = request.all_token_ids[:-1]
            shared = {each.number: self._reusable(each.tokens, tokens) for each in self._slots}
            # Most of a slot must be of use, or it may be another conversation's.
            free = [each for each in self._slots if not each.owner or each.owner.is_finished()]
            suited = [each for each in free if 2 * shared[each.number] > len(each.tokens)]
            slot = max(
                suited, key=lambda each: shared[each.number], default=(free or self._slots)[0]
            )
            slot.owner, slot.agreed = request, shared[slot.number]
            slot.own_rows = self._network.head.no_rows()
            del slot.tokens[slot.agreed :]
        self._slots.sort(key=lambda each: each is slot)
        return slot

    def _reusable(self, cached: Sequence[int], tokens: Sequence[int]) -> int:
        """A recurrent state cannot go back to an earlier token."""
        count = sum(takewhile(bool, map(eq, cached, tokens)))
        return 0 if self._network.is_recurrent and count < len(cached) else count

    @torch.inference_mode()
    def _ask(self, slot: Slot, request: Request, tokens: Sequence[int]) -> tuple[int, float]:
        """`tokens` are the request's, and then any drafts."""
        head, sampling = self._network.head, Sampling.of(request.sampling_params)
        if slot.own_rows.tokens_seen < request.num_tokens:
            head.follow(slot.own_rows, request.all_token_ids)
        known = slot.agreed
        known += self._reusable(slot.tokens[known:], tokens[known:-1])
        while known < len(tokens):
            start, stop = time.perf_counter(), min(known + MOST_TOKENS, len(tokens))
            stop = stop if stop == len(tokens) else min(stop, request.num_tokens)
            drafts = max(0, stop - request.num_tokens) if self._network.is_recurrent else 0
            hidden = self._network.run(slot.number, known, tokens[known:stop], drafts)
            slot.tokens[known:] = tokens[known : stop - drafts]
            choice = head.choose(hidden, slot.own_rows, sampling, stop - 1)
            self._cost.observe(stop - known, time.perf_counter() - start)
            known = stop
        slot.agreed = min(len(slot.tokens), request.num_tokens)
        return choice
