"""The scheduler's and the sampler's features on our operators. One engine serves many checks."""

import collections
import sys

import pytest
import torch

from tests.support import engine
from tests.support.engine import as_tensor, generate, in_fork, refusal
from tests.support.models import AWQ, edit_config, write_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_model(folder, "qwen3", AWQ)
    return folder


def tokens_of(outputs):
    return [list(output.outputs[0].token_ids) for output in outputs]


def prompts():
    shared = torch.randint(200, (100,), generator=torch.Generator().manual_seed(0)).tolist()
    return [[*shared[:length], length] for length in (100, 3, 70, 90, 33)]


def run_alone(model):
    llm = engine.start(model, **engine.EXACT, enable_prefix_caching=False)
    outputs = [generate(llm, [prompt], max_tokens=40, logprobs=-1)[0] for prompt in prompts()]
    return torch.stack([as_tensor(output.outputs[0].logprobs) for output in outputs]).numpy()


def run_squeezed(model):
    sizes = {"max_num_batched_tokens": 24, "max_num_seqs": 8, "max_model_len": 160}
    llm = engine.start(
        model,
        **engine.EXACT,
        **sizes,
        block_size=16,
        num_gpu_blocks_override=14,
        disable_log_stats=False,
    )
    outputs = generate(llm, prompts(), max_tokens=40, logprobs=-1)
    counters = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
    return torch.stack(
        [as_tensor(output.outputs[0].logprobs) for output in outputs]
    ).numpy(), counters


def test_chunks_cached_prefixes_and_preemption_change_nothing(model):
    squeezed, counters = in_fork(run_squeezed, model)
    assert counters["vllm:prefix_cache_hits"] > 0
    assert counters["vllm:num_preemptions"] > 0
    torch.testing.assert_close(squeezed, in_fork(run_alone, model), rtol=0, atol=1e-4)


def sample_in_many_ways(model):
    llm, prompt = engine.start(model, **engine.EXACT), prompts()[1]

    def run(others=(), **sampling):
        return tokens_of(generate(llm, [prompt, *others], **{"max_tokens": 20} | sampling))[0]

    draws = generate(llm, [prompt] * 1000, max_tokens=1, temperature=0.5)
    stop = run()[2]
    return {
        "greedy": run(),
        "seeded": run(temperature=1, seed=1),
        "seeded in a batch": run(prompts(), temperature=1, seed=1),
        "other seed": run(temperature=1, seed=2),
        "top one": run(temperature=1, top_k=1),
        "tiny top p": run(temperature=1, top_p=1e-6),
        "biased": run(logit_bias={7: 100}),
        "allowed": run(temperature=1, allowed_token_ids=[5, 6]),
        "penalized": run(
            allowed_token_ids=list(range(20)),
            repetition_penalty=1e6,
            logit_bias=dict.fromkeys(range(20), 50),
            max_tokens=10,
        ),
        "stopped": run(stop_token_ids=[stop]),
        "held": run(stop_token_ids=[stop], min_tokens=6),
        "draws": collections.Counter(tokens[0] for tokens in tokens_of(draws)),
        "logprobs": engine.prefill_logprobs(llm, prompt)[-1].numpy(),
    }


@pytest.fixture(scope="module")
def runs(model):
    return in_fork(sample_in_many_ways, model)


def test_seeds(runs):
    assert runs["seeded"] == runs["seeded in a batch"]
    assert runs["other seed"] != runs["seeded"] != runs["greedy"]


def test_top_k_and_top_p(runs):
    assert runs["top one"] == runs["tiny top p"] == runs["greedy"]


def test_bias_allowed_tokens_and_penalties(runs):
    assert runs["biased"] == [7] * 20
    assert set(runs["allowed"]) == {5, 6}
    assert len(set(runs["penalized"])) == 10


def test_min_tokens_holds_back_a_stop(runs):
    assert len(runs["stopped"]) <= 3
    assert len(runs["held"]) > 6


def test_draws_follow_the_distribution(runs):
    expected = 1000 * (torch.from_numpy(runs["logprobs"]) / 0.5).softmax(0)
    for token in expected.topk(3).indices.tolist():
        assert abs(runs["draws"][token] - expected[token]) < 5 * expected[token] ** 0.5


def refusal_beside_a_plugin(model, folder):
    sys.path.append(str(folder))
    return engine._refusal(model)


def test_an_installed_logits_processor_is_not_passed_over(model, tmp_path):
    (installed := tmp_path / "censor-1.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: censor\nVersion: 1\n")
    (installed / "entry_points.txt").write_text("[vllm.logits_processors]\nban = censor:Ban\n")
    assert "pip uninstall censor" in in_fork(refusal_beside_a_plugin, model, tmp_path)


def context_within_four_gibibytes(model, **options):
    from vllm_plugin_lowbit import host

    # What the engine itself leaves of the limit. The plan's buffers take nearly 256 MiB of it.
    host.free_memory = lambda: (1 << 30) + (256 << 20)
    try:
        return engine.start(model, max_num_seqs=4, **options).model_config.max_model_len
    except ValueError as problem:
        return str(problem)


def test_a_long_context_is_fitted_to_the_memory_limit(tmp_path):
    write_model(tmp_path, "qwen3", head_dim=512, num_key_value_heads=4)
    edit_config(tmp_path, max_position_embeddings=100_000)
    fitted = in_fork(context_within_four_gibibytes, tmp_path)
    assert 30_000 < fitted <= 32_768  # 16 KiB a token, in half of the rest.
    message = in_fork(context_within_four_gibibytes, tmp_path, max_model_len=90_000)
    assert f"maximum model length is {fitted}" in message


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lowbit": {"activation": "float"}}, "Choose from: activations, weights, head"),
        ({"lowbit": {"activations": "int4"}}, "Choose from: auto, float"),
        ({"load_format": "sharded_state"}, "cannot load with --load-format sharded_state"),
        ({"kv_cache_memory_bytes": 1 << 50}, "Lower --kv-cache-memory-bytes"),
    ],
)
def test_bad_options_are_explained(model, options, message):
    assert message in refusal(model, **options)
