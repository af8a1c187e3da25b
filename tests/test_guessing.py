"""Lookup, and how much is drafted, against made-up texts and made-up costs."""

import random

import pytest

from vllm_plugin_lowbit.serving.cpu.speculation.lookup import Lookup
from vllm_plugin_lowbit.serving.cpu.speculation.step_cost import StepCost


def guess(lookup):
    return lookup.tokens[lookup.match.source] if lookup.match.length else None


def test_the_longest_match_wins_over_the_latest():
    assert guess(Lookup([1, 2, 3, 4, 50, 9, 4, 60, 1, 2, 3, 4])) == 50
    assert guess(Lookup([1, 2, 3])) is guess(Lookup([1])) is None


def test_a_copy_is_taken_up_again_after_a_change():
    lookup = Lookup([*range(100, 140), 121, 7, *range(100, 120)])
    for token in (999, 121):
        lookup.append(token)
    assert guess(lookup) == 122


def test_tokens_that_come_together_are_found_like_any_others():
    text = random.Random(0).sample(range(1000), 40)
    for place in range(1, 39):
        lookup = Lookup(text[:10])
        lookup.extend(text[10:20])
        lookup.extend([*text[20:], *text[place - 1 : place + 1]])
        assert (guess(lookup), lookup.match.length) == (text[place + 1], 2)


class CountingList(list):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return super().__getitem__(index)


def test_a_token_costs_the_same_in_any_context():
    def reads(length):
        draw = random.Random(0)
        lookup = Lookup(draw.choices(range(2), k=length))
        lookup.tokens = CountingList(lookup.tokens)
        for token in draw.choices(range(2), k=500):
            lookup.append(token)
        return lookup.tokens.reads

    assert reads(100_000) < 1.3 * reads(2000)


def test_costs_follow_a_slower_machine_at_sizes_that_no_longer_run():
    cost, draw = StepCost(), random.Random(0)
    for tokens in draw.choices([1, 2, 4, 8], k=300):
        cost.observe(tokens, (0.03 + 0.01 * tokens) * draw.lognormvariate(0, 0.05))
    for _ in range(30):
        cost.observe(1, 0.08)
    assert cost.seconds(8)[0] == pytest.approx(0.22, rel=0.15)


class Drafter:
    """It is right at a given rate, and takes a tenth of a step for each guess."""

    source, spent = "test", 0

    def __init__(self, text, rate):
        self._text, self._rate, self._draw = text, rate, random.Random(0)

    def has_room(self, requests, length):
        return True

    def offer(self, request):
        return self._ask, 0.1, 0

    def _ask(self, tokens):
        self.spent += 0.1
        is_right = self._draw.random() < self._rate and len(tokens) < len(self._text)
        return self._text[len(tokens)] if is_right else 0, 0.8


def speedup(texts, seconds, drafter=None):
    """Over steps without drafts, where each text's first half is its prompt."""
    from vllm import SamplingParams
    from vllm.v1.request import Request

    from vllm_plugin_lowbit.serving.cpu.speculation.speculator import Speculator

    speculator, spent, half = Speculator(10**6, StepCost()), 0, len(texts[0]) // 2
    speculator.model, settings = drafter, SamplingParams(temperature=0, max_tokens=half)
    rests = {Request(str(n), t[:half], settings, None): t[half:] for n, t in enumerate(texts)}
    while running := [request for request in rests if rests[request]]:
        drafts = {}
        if speculator.wants_to_look(len(running)):
            drafts = speculator.propose(dict.fromkeys(running, 15), len(running), 2048)
        tokens = len(running) + sum(map(len, drafts.values()))
        for request in running:
            for draft in (*drafts.get(request, ()), None):
                request.append_output_token_ids(token := rests[request].pop(0))
                if draft != token or not rests[request]:
                    break
        speculator.cost.observe(tokens, seconds(tokens))
        spent += seconds(tokens)
    return half * seconds(len(texts)) / (spent + (drafter.spent if drafter else 0))


def memory_bound(tokens):
    return max(1 + 0.03 * tokens, 0.2 * tokens)


def test_a_copy_is_drafted_boldly():
    assert speedup([list(range(300)) * 2], memory_bound) > 4


@pytest.mark.parametrize(("rate", "least"), [(0.75, 1.7), (0, 0.98)])
def test_a_drafter_is_asked_as_far_as_it_pays(rate, least):
    text = list(range(1, 4001))
    assert speedup([text], memory_bound, Drafter(text, rate)) > least


def test_a_batch_that_has_rested_takes_up_drafts_again():
    draw = random.Random(0)
    copies = [draw.sample(range(10**5), 300) for _ in range(12)]
    texts = [[*copy, *draw.sample(range(10**5), 50), *copy[:250]] for copy in copies]
    assert speedup(texts, lambda tokens: 1 + 0.02 * tokens) > 1.8


@pytest.mark.parametrize(
    ("sequences", "seconds"),
    [(1, memory_bound), (1, lambda tokens: tokens**0.9), (32, memory_bound)],
    ids=["dense", "experts", "busy"],
)
def test_drafts_that_do_not_pay_are_soon_given_up(sequences, seconds):
    draw = random.Random(0)
    texts = [draw.choices(range(30), k=1000) for _ in range(sequences)]
    assert speedup(texts, seconds) > 0.98
