"""The step plan in the engine: who gets one, what it saves, and that its bits never vary."""

import sys

import pytest
import torch

from tests.support import engine
from tests.support.engine import as_tensor, generate, in_fork, runner_of
from tests.support.families import EXPERTS, GEMMA_4_EXPERTS, GEMMA_4_SHARING, GPT_OSS, SMALL_STATE
from tests.support.models import (
    AWQ,
    BLOCK_FP8,
    COMPRESSED,
    DEEPSEEK,
    GPTQ,
    write_model,
)

WINDOW = {"sliding_window": 37}
DENSE = {
    "llama": (AWQ, {}),
    "qwen2": (GPTQ, {}),
    "qwen3": (BLOCK_FP8, {}),
    "mistral": (COMPRESSED, WINDOW),
    "gemma3_text": (AWQ, WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}),
}
FAMILIES = DENSE | {
    "qwen3_moe": (AWQ, EXPERTS | {"norm_topk_prob": True}),
    "qwen3_5_text": (None, SMALL_STATE),
    "gemma4_text": (AWQ, GEMMA_4_EXPERTS | GEMMA_4_SHARING),
    "gpt_oss": (None, GPT_OSS),
}
STEPS = 6


def calls_in_a_decode_pass(llm):
    """To Python functions and built-ins, inside the model's forward pass."""
    model, counts = runner_of(llm).model, []

    def count(frame, event, argument):
        counts[-1] += event in ("call", "c_call")

    def start(*_):
        counts.append(0)
        sys.setprofile(count)

    with (
        model.register_forward_pre_hook(start),
        model.register_forward_hook(lambda *_: sys.setprofile(None)),
    ):
        generate(llm, [[5, 6, 7]], max_tokens=2)
    return counts[-1]


def prompts():
    tokens = torch.randint(200, (4, 150), generator=torch.Generator().manual_seed(0)).tolist()
    return [tokens[0], tokens[1][:3], tokens[0][:70] + tokens[2][:20], tokens[3][:41]]


def logprobs_of(outputs):
    return torch.stack([as_tensor(output.outputs[0].logprobs) for output in outputs]).numpy()


def run_in_many_ways(model):
    from vllm_plugin_lowbit.kernels.cpu.library import native

    llm = engine.start(model, block_size=16)
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    sampling = {"max_tokens": STEPS, "logprobs": -1}

    def alone():
        outputs = []
        for prompt in prompts():
            assert llm.reset_prefix_cache()
            outputs += generate(llm, [prompt], **sampling)
        return logprobs_of(outputs)

    def together(**options):
        assert llm.reset_prefix_cache()
        return logprobs_of(generate(llm, prompts(), **sampling, **options))

    runs = {"alone": alone(), "in a batch": together()}
    runs["with prompt logprobs"] = together(prompt_logprobs=1)
    cached = generate(llm, prompts(), **sampling)
    assert cached[0].num_cached_tokens > 0
    runs["from the prefix cache"] = logprobs_of(cached)
    for threads, chunk in [(1, 7), (5, 50)]:
        native.set_thread_count(threads)
        scheduler.max_num_scheduled_tokens = chunk
        runs[f"{threads} threads, chunks of {chunk}"] = together()
    return runs, runner_of(llm).planned.plan.host_calls, calls_in_a_decode_pass(llm)


@pytest.fixture(scope="module", params=FAMILIES)
def outcome(request, tmp_path_factory):
    folder, (format_, settings) = tmp_path_factory.mktemp("model"), FAMILIES[request.param]
    torch.manual_seed(0)
    write_model(folder, request.param, format_, **settings)
    return in_fork(run_in_many_ways, folder)


def test_a_decode_pass_runs_natively_from_end_to_end(outcome):
    _, host_calls, python_calls = outcome
    assert host_calls == []
    assert python_calls < 100


def test_logprobs_have_the_same_bits_however_they_are_reached(outcome):
    runs = outcome[0]
    assert [way for way, bits in runs.items() if bits.tobytes() != runs["alone"].tobytes()] == []


def has_plan(model, **options):
    llm = engine.start(model, **options)  # Once it is freed, so is its plan.
    return runner_of(llm).planned is not None


@pytest.mark.parametrize(
    ("family", "settings", "options", "expected"),
    [
        ("llama", {}, {"enforce_eager": True}, False),
        ("llama", {}, {"enable_lora": True, "max_num_batched_tokens": 8, "max_num_seqs": 2}, False),
        ("deepseek_v3", DEEPSEEK, {}, False),
        ("cohere", {}, {}, True),
    ],
)
def test_who_else_has_a_plan(tmp_path, family, settings, options, expected):
    write_model(tmp_path, family, **settings)
    assert in_fork(has_plan, tmp_path, **options) == expected


def logprobs_after_a_failed_plan(model, tokens):
    from vllm_plugin_lowbit.serving.cpu.planning import planned_forward

    def fail(*_):
        raise RuntimeError("a step cannot be built")

    planned_forward.Plan = fail
    llm = engine.start(model, **engine.EXACT)
    assert runner_of(llm).planned is None
    return engine.prefill_logprobs(llm, tokens).numpy()


def test_a_model_whose_plan_fails_runs_eagerly(tmp_path):
    reference = write_model(tmp_path, format_=AWQ)
    logprobs = in_fork(logprobs_after_a_failed_plan, tmp_path, reference["input_ids"].tolist())
    assert engine.error(torch.from_numpy(logprobs), reference["logits"]) < 0.005
