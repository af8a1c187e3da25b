"""Runs the same requests with speculation off and on. Every bit of the answers must agree."""

import random
from collections import Counter

from tests.support import engine

OFF = {"speculation": "off"}


def prompts(count, length=40):
    """They repeat themselves, so that lookup has something to find."""
    draw = random.Random(0)
    return [[3 + n, *draw.choices(range(3, 12), k=length + 7 * n % 30)] for n in range(count)]


def answers(llm, requests, adapters=None):
    """`requests` are pairs of a prompt and its sampling settings."""
    from vllm import SamplingParams

    usual = {"temperature": 0, "max_tokens": 40, "logprobs": 3, "ignore_eos": True}
    settings = [SamplingParams(**usual | own) for _, own in requests]
    outputs = llm.generate(
        [prompt for prompt, _ in requests], settings, lora_request=adapters, use_tqdm=False
    )
    return [
        {
            "prompt": output.prompt_token_ids,
            "tokens": list(each.token_ids),
            "end": (each.text, each.finish_reason, each.stop_reason, each.cumulative_logprob),
            "logprobs": [
                {token: (entry.logprob, entry.rank) for token, entry in row.items()}
                for row in (*(output.prompt_logprobs or ())[1:], *(each.logprobs or ()))
            ],
        }
        for output in outputs
        for each in output.outputs
    ]


def counters(llm):
    values = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    names = {
        "drafted": "spec_decode_num_draft_tokens",
        "accepted": "spec_decode_num_accepted_tokens",
    }
    names |= {"preempted": "num_preemptions", "cached": "prefix_cache_hits"}
    counted = Counter({short: values.get(f"vllm:{name}", 0) for short, name in names.items()})
    for metric in llm.get_metrics():
        if metric.name.startswith("vllm:spec") and (source := metric.labels.get("source")):
            kind = "accepted" if "accepted" in metric.name else "drafted"
            counted[f"{kind} by {source}"] = metric.value
    return counted


def guess_from(known):
    """Replaces the guesser with one that is right four times in five, under any sampling."""
    from vllm_plugin_lowbit.serving.cpu.attention.caches import MOST_IN_A_STEP
    from vllm_plugin_lowbit.serving.cpu.speculation.speculator import Speculator

    texts, draw = {tuple(each["prompt"]): each["tokens"] for each in known}, random.Random(0)

    def propose(self, limits, tokens, room):
        drafts, room = {}, min(room, MOST_IN_A_STEP)
        for request, limit in limits.items():
            rest = texts[tuple(request.prompt_token_ids)][request.num_output_tokens :]
            right = [*rest, 5, 5, 5][: max(0, min(draw.randrange(10), limit, room))]
            drafts[request] = [each if draw.random() < 0.8 else each ^ 1 for each in right]
            room -= len(right)
        return drafts

    Speculator.propose = propose


def make_drafts_free():
    """So that how much is drafted does not depend on how busy the machine is."""
    from vllm_plugin_lowbit.serving.cpu.speculation.step_cost import StepCost

    def seconds(self, first, count=1):
        return [0.01 if self.is_for_drafts else 1.0] * count

    StepCost.seconds, StepCost.is_for_drafts = seconds, False


def run(model, rounds, known=None, adapters=None, **options):
    """Each round is a batch of requests. Without `known` answers, the real guesser runs."""
    guess_from(known) if known else make_drafts_free()
    llm = engine.start(model, disable_log_stats=False, **options)
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    if scheduler.speculator.model:
        scheduler.speculator.model._cost.is_for_drafts = True
    try:
        found = [each for requests in rounds for each in answers(llm, requests, adapters)]
        return found, counters(llm)
    finally:
        llm.llm_engine.engine_core.shutdown()


def without_drafts(model, rounds, lowbit=None, **options):
    found, counted = engine.in_fork(run, model, rounds, lowbit=(lowbit or {}) | OFF, **options)
    assert counted["drafted"] == 0
    return found


def assert_same(expected, model, rounds, **options):
    """Returns the counters."""
    found, counted = engine.in_fork(run, model, rounds, **options)
    for one, other in zip(found, expected, strict=True):
        assert one == other
    assert counted["accepted"] > 0
    return counted
