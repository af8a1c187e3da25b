"""Chooses a step's drafts, so that it is expected to give the most tokens a second."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping
from itertools import accumulate

from vllm.v1.request import Request

from vllm_plugin_lowbit.serving.cpu.attention.caches import MOST_IN_A_STEP
from vllm_plugin_lowbit.serving.cpu.speculation.draft_model import DraftModel
from vllm_plugin_lowbit.serving.cpu.speculation.guessing import Draft, Guesser, Prices
from vllm_plugin_lowbit.serving.cpu.speculation.layer_drafts import LayerDrafts
from vllm_plugin_lowbit.serving.cpu.speculation.step_cost import StepCost

HORIZON = 64  # The steps over which a draft model may earn back its reading of a prompt.
# Looking for drafts costs time too. While they promise less than this gain, a step on average
# looks at no more than so many requests.
WORTHWHILE, LOOKS_IN_A_STEP = 1.02, 3


class Speculator:
    def __init__(self, vocabulary: int, cost: StepCost) -> None:
        self.cost = cost
        self.model: DraftModel | LayerDrafts | None = None
        self.sources: dict[str, list[str]] = {}  # Of the last drafts, by their request's id.
        self._vocabulary = vocabulary
        self._guessers: dict[str, Guesser] = {}
        self._shared_odds: defaultdict[Hashable, float] = defaultdict(float)
        self._steps_rested = math.inf

    def wants_to_look(self, requests: int) -> bool:
        """Ask once in each step, before `propose`."""
        self._steps_rested += 1
        has_rested = self._steps_rested * LOOKS_IN_A_STEP >= requests
        return has_rested and requests < MOST_IN_A_STEP and self.cost.is_known

    def forget(self, request: Request) -> None:
        self._guessers.pop(request.request_id, None)
        self.sources.pop(request.request_id, None)

    def propose(
        self, limits: Mapping[Request, int], tokens: int, room: int
    ) -> dict[Request, list[int]]:
        """For a step that has `tokens` already, and room for so many more.

        `limits` has the most drafts that each decoding request can take.
        """
        if (room := min(room, MOST_IN_A_STEP)) <= 0:
            return {}
        steps = self.cost.seconds(tokens, room + 1)
        drafts = {
            request: self._drafts(request, Prices(steps[: limit + 1], tokens), len(limits))
            for request, limit in limits.items()
        }
        # A request's chances fall from draft to draft, so any count takes its first ones.
        owners = [(draft.chance, request) for request, own in drafts.items() for draft in own]
        owners.sort(key=lambda owner: -owner[0])
        expected = accumulate((chance for chance, _ in owners), initial=float(tokens))
        rates = [count / seconds for count, seconds in zip(expected, steps, strict=False)]
        self._steps_rested = math.inf if max(rates) >= WORTHWHILE * rates[0] else 0
        chosen: dict[Request, list[int]] = defaultdict(list)
        for _, request in owners[: rates.index(max(rates))]:
            chosen[request].append(drafts[request][len(chosen[request])].token)
        for request in chosen:
            self.sources[request.request_id] = list(map(self._source_of, drafts[request]))
        return chosen

    def _source_of(self, draft: Draft) -> str:
        return self.model.source if self.model and draft.is_modelled else "lookup"

    def _drafts(self, request: Request, prices: Prices, requests: int) -> list[Draft]:
        params, tokens = request.sampling_params, request.all_token_ids
        assert params is not None
        if guesser := self._guessers.get(request.request_id):
            guesser.follow(tokens[guesser.length :])
        else:
            guesser = Guesser(tokens[:], params.temperature == 0, self._shared_odds)
            self._guessers[request.request_id] = guesser
        ask = None
        if self.model and self.model.has_room(requests, request.num_tokens + len(prices.steps)):
            ask, asking, reading = self.model.offer(request)
            steps_left = min(request.max_tokens - request.num_output_tokens, HORIZON)
            prices = prices._replace(asking=asking, catching_up=reading / steps_left)
        ends = {params.eos_token_id, *(params.stop_token_ids or ())}
        return guesser.drafts(prices, ends, self._vocabulary, ask)
