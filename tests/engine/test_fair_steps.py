"""How a server's steps divide prompts, on a made-up clock. The answers keep their bits."""

import itertools
import random
from types import SimpleNamespace

import pytest

from tests.support.engine import in_fork
from tests.support.families import SMALL_STATE
from tests.support.models import DEEPSEEK, edit_config, write_model

CONTEXT, LONG = 4096, 3000
FAMILIES = {"llama": {}, "qwen3_5_text": SMALL_STATE}


def step_seconds(tokens):
    return 0.01 + 0.002 * tokens


class Engine:
    """vLLM's engine as a server sets it up. `steps` has each step's tokens by request."""

    def __init__(self, model, **options):
        from vllm import AsyncEngineArgs, LLMEngine

        from vllm_plugin_lowbit.serving.cpu.scheduling import fair_scheduler

        options |= {"quantization": "lowbit", "skip_tokenizer_init": True}
        self._engine = LLMEngine.from_engine_args(AsyncEngineArgs(str(model), **options))
        scheduler = self._engine.engine_core.engine_core.scheduler
        self.steps, self.outputs, self._now, schedule = [], {}, 0.0, scheduler.schedule

        def timed_schedule(*args):
            output = schedule(*args)
            counts = output.num_scheduled_tokens.items()
            self.steps.append({name.partition("-")[0]: count for name, count in counts})
            self._now += step_seconds(output.total_num_scheduled_tokens)
            return output

        scheduler.schedule = timed_schedule
        fair_scheduler.time = SimpleNamespace(perf_counter=lambda: self._now)

    def add(self, name, tokens, **sampling):
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        usual = {"max_tokens": 2, "seed": 0, "logprobs": 3, "ignore_eos": True, "detokenize": False}
        usual["output_kind"] = RequestOutputKind.FINAL_ONLY
        prompt = {"prompt_token_ids": random.Random(name).choices(range(200), k=tokens)}
        self._engine.add_request(name, prompt, SamplingParams(**usual | sampling))

    def run(self, until=None, steps=10_000):
        """Returns the steps that it took."""
        first = len(self.steps)
        while len(self.steps) < first + steps and until not in self.outputs:
            self.outputs |= {each.request_id: each for each in self._engine.step() if each.finished}
        return self.steps[first:]


def a_busy_day(model, **options):
    engine, seen = Engine(model, **options), {}
    engine.add("alone", LONG)
    seen["alone"] = engine.run("alone")
    engine.add("long", LONG)
    engine.run(steps=1)
    engine.add("short", 20, max_tokens=1)
    seen["short"] = engine.run("short")
    engine.run("long")
    engine.add("siblings", LONG, n=3, max_tokens=1)
    seen["siblings"] = engine.run("siblings")
    engine.add("stream", 20, max_tokens=CONTEXT - 20)
    engine.run(steps=10)
    engine.add("beside", LONG)
    seen["beside"] = engine.run("beside")
    answers = ((name, each) for name, output in engine.outputs.items() for each in output.outputs)
    return seen, {(name, each.index): each.logprobs for name, each in answers}


@pytest.fixture(scope="module", params=FAMILIES)
def days(request, tmp_path_factory):
    """With fair steps, and with a flag that turns them off."""
    model, settings = tmp_path_factory.mktemp("model"), FAMILIES[request.param]
    write_model(model, request.param, **settings, max_position_embeddings=CONTEXT)
    edit_config(model, dtype="bfloat16")
    return in_fork(a_busy_day, model), in_fork(a_busy_day, model, long_prefill_token_threshold=2048)


def sizes(steps):
    return [sum(step.values()) for step in steps]


@pytest.mark.each_vllm
def test_a_stream_moves_in_every_step_and_no_step_is_long(days):
    (fair, _), (stock, _) = days
    assert all("stream" in step for step in fair["beside"])
    assert step_seconds(max(sizes(fair["beside"]))) < 10 * step_seconds(1)
    assert max(sizes(stock["beside"])) > 1000


def test_a_lone_prompt_is_read_in_large_steps(days):
    (fair, _), _ = days
    assert len(fair["alone"]) <= 5


def test_a_short_prompt_does_not_wait_for_a_long_one(days):
    (fair, _), _ = days
    (step,) = fair["short"]
    assert step["short"] == 20
    assert 0 < step["long"] < 600


def test_a_text_that_is_asked_for_three_times_is_read_once(days):
    (fair, _), _ = days
    assert sum(sizes(fair["siblings"])) < 1.5 * LONG


def test_the_answers_keep_their_bits(days):
    (_, fair), (_, stock) = days
    assert len(fair) == 7
    assert fair == stock


def steps_beside_a_stream(model):
    engine = Engine(model)
    engine.add("stream", 20, max_tokens=CONTEXT - 20)
    engine.run(steps=10)
    engine.add("long", LONG)
    return [step["long"] for step in engine.run("long") if "long" in step]


def test_expanded_latent_attention_is_not_cut_finely(tmp_path):
    write_model(tmp_path, "deepseek_v3", **DEEPSEEK, max_position_embeddings=CONTEXT)
    counts = in_fork(steps_beside_a_stream, tmp_path)
    ends = itertools.accumulate(counts)
    assert sum(2048 < end <= 2560 for end in ends) <= 3
    assert sorted(counts)[-3] < 100
