"""The step plan in the engine: who gets one, what it saves, its bits, and its faults."""

import sys
from unittest import mock

import numpy as np
import pytest
import torch

from tests.plan.faults import FAULTS
from tests.support import engine
from tests.support.engine import as_tensor, generate, in_fork, runner_of
from tests.support.families import (
    CONVERTED,
    EXPERTS,
    GEMMA_4_EXPERTS,
    GEMMA_4_SHARING,
    GPT_OSS,
    SMALL_STATE,
    SPARSE,
)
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
    "deepseek_v3": (AWQ, DEEPSEEK),
    "deepseek_v32": (None, SPARSE),
}
# vLLM chooses some of its code by the dtype. These files are in fp16, but a GGUF runs in bf16.
CASES = [(family, dtype) for family in FAMILIES for dtype in ("auto", "bfloat16")]
STEPS = 6
FP32_LIMIT = 1e-4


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


def run_in_many_ways(model, dtype):
    from vllm_plugin_lowbit.kernels.cpu.library import native

    llm = engine.start(model, dtype=dtype, block_size=16)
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


@pytest.fixture(scope="module", params=CASES, ids=" ".join)
def outcome(request, tmp_path_factory):
    family, dtype = request.param
    folder, (format_, settings) = tmp_path_factory.mktemp("model"), FAMILIES[family]
    torch.manual_seed(0)
    write_model(folder, family, format_, **settings)
    return in_fork(run_in_many_ways, folder, dtype)


def test_a_decode_pass_runs_natively_from_end_to_end(outcome):
    _, host_calls, python_calls = outcome
    assert host_calls == []
    assert python_calls < 100


def test_logprobs_have_the_same_bits_however_they_are_reached(outcome):
    runs = outcome[0]
    assert [way for way, bits in runs.items() if bits.tobytes() != runs["alone"].tobytes()] == []


def worst_error(actual, expected):
    actual, expected = (x - x.mean(-1, keepdims=True) for x in (actual, expected))
    errors = np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    return np.nan_to_num(errors, nan=np.inf).max()


def errors_against_eager(model, faults):
    """Of a batch of prompts and its decode steps: with the plan as it is, then with each fault."""
    from vllm_plugin_lowbit import step_plan

    llm = engine.start(model, **engine.EXACT, block_size=16, kv_cache_memory_bytes=32 << 20)
    runner = runner_of(llm)

    def logprobs():
        assert llm.reset_prefix_cache()
        for cache in runner.kv_caches:
            cache.zero_()
        return logprobs_of(generate(llm, prompts(), max_tokens=STEPS, logprobs=-1))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "_may_have_media", lambda batch: True)  # Such steps run eagerly.
        expected = logprobs()
    errors = {"none": worst_error(logprobs(), expected)}
    for fault in faults:
        with pytest.MonkeyPatch.context() as patch:
            fault(patch)
            patch.setattr(step_plan, "check", lambda *_: None)
            patch.setattr(runner, "planned", planned_again(runner))
            errors[fault.__name__] = worst_error(logprobs(), expected)
    return errors


@torch.inference_mode()
def planned_again(runner):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner.model, "forward", runner.planned.eager)
        return type(runner.planned)(runner)


@pytest.mark.parametrize("family", FAMILIES)
def test_in_fp32_the_plan_is_the_models_own_code_and_a_fault_is_not(tmp_path, family):
    format_, settings = FAMILIES[family]
    torch.manual_seed(0)
    write_model(tmp_path, family, format_, **settings)
    errors = in_fork(errors_against_eager, tmp_path, FAULTS if family == "qwen3" else [])
    assert errors.pop("none") < FP32_LIMIT
    assert [fault for fault, error in errors.items() if error < 100 * FP32_LIMIT] == []


def faults_that_pass_at_start_up(model, **options):
    from vllm_plugin_lowbit.step_plan import UnplannableError

    llm, passed = engine.start(model, **options), []
    for fault in FAULTS:
        with pytest.MonkeyPatch.context() as patch:
            fault(patch)
            try:
                planned_again(runner_of(llm))
                passed.append(fault.__name__)
            except UnplannableError as reason:
                if str(reason) != "its plan gave another result than its own code":
                    raise
    return passed


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
@pytest.mark.parametrize("mode", engine.MODES)
def test_the_check_at_start_up_catches_each_fault(tmp_path, family, mode):
    format_, settings = FAMILIES[family]
    torch.manual_seed(0)
    write_model(tmp_path, family, format_, **settings)
    assert in_fork(faults_that_pass_at_start_up, tmp_path, **engine.MODES[mode][0]) == []


def start_and_listen(model, **options):
    """The engine, and the line that it logs about its plan."""
    with mock.patch("vllm_plugin_lowbit.serving.cpu.runner.logger") as logger:
        llm = engine.start(model, **options)
    line, *others = (call.args[0] % call.args[1:] for call in logger.method_calls)
    has_no_plan = runner_of(llm).planned is None
    assert has_no_plan == ("without a step plan" in line)
    no_drafts = "lowbit: speculation is off, because the model has no step plan."
    assert others == ([no_drafts] if has_no_plan else [])
    return llm, line


def plan_line(model, **options):
    return start_and_listen(model, **options)[1]


GROUPS = {"topk_method": "group_limited_greedy", "n_group": 2, "num_key_value_heads": 4}
SHORT_STEPS = {"enable_lora": True, "max_num_batched_tokens": 8, "max_num_seqs": 2}


@pytest.mark.parametrize(
    ("family", "settings", "options", "ending"),
    [
        ("llama", {}, {"enforce_eager": True}, "because --enforce-eager is set."),
        ("llama", {}, SHORT_STEPS, "because its steps are very short."),
        ("deepseek_v2", CONVERTED["deepseek-v2"][1] | GROUPS, {}, "It leaves nothing to PyTorch."),
        (*CONVERTED["glm4-moe"], {}, "It leaves nothing to PyTorch."),
        (*CONVERTED["minimax-m2"], {}, "It leaves nothing to PyTorch."),
        ("cohere", {}, {}, "It leaves nothing to PyTorch."),
    ],
)
def test_who_else_has_a_plan(tmp_path, family, settings, options, ending):
    write_model(tmp_path, family, **settings)
    assert in_fork(plan_line, tmp_path, **options).endswith(ending)


def line_with_a_lossy_embedding(model):
    from vllm.model_executor.models.transformers import TransformersForCausalLM as Model

    embed = Model.embed_input_ids
    Model.embed_input_ids = lambda self, ids: embed(self, ids) * 1.02
    return plan_line(model, enable_lora=True, enable_lora_embedding_modules=True)


def test_a_model_that_needs_its_ids_is_not_planned_from_embeddings(tmp_path):
    write_model(tmp_path)
    line = in_fork(line_with_a_lossy_embedding, tmp_path)
    assert line.endswith("because it needs more of its token ids than their embeddings.")


def logprobs_after_a_failed_plan(model, tokens):
    from vllm_plugin_lowbit import step_plan

    def fail(*_):
        raise RuntimeError("an instruction cannot be built")

    step_plan.Plan = fail
    llm, line = start_and_listen(model, **engine.EXACT)
    assert line.endswith("without a step plan, which failed: an instruction cannot be built")
    return engine.prefill_logprobs(llm, tokens).numpy()


def test_a_model_whose_plan_fails_runs_eagerly(tmp_path):
    reference = write_model(tmp_path, format_=AWQ)
    logprobs = in_fork(logprobs_after_a_failed_plan, tmp_path, reference["input_ids"].tolist())
    assert engine.error(torch.from_numpy(logprobs), reference["logits"]) < 0.005
