"""Drafts change no token and no logprob, whatever the settings and the model."""

import pytest
import torch

from tests.support.adapters import request_for, write_adapter
from tests.support.engine import in_fork
from tests.support.families import OLDER, RECENT, SMALL_STATE, SPARSE
from tests.support.models import AWQ, edit_config, write_model
from tests.support.speculation import assert_same, prompts, run, without_drafts

SEEDED = {"temperature": 0.8, "seed": 7}
SAMPLING = [
    {},
    {"logprobs": None},
    {"logprobs": -1, "prompt_logprobs": 2},
    {"logprobs": None, "logprob_token_ids": [4, 9, 100]},
    SEEDED,
    SEEDED | {"top_k": 5},
    SEEDED | {"top_p": 0.5, "logprobs": 0},
    SEEDED | {"min_p": 0.2},
    SEEDED | {"allowed_token_ids": [4, 5, 6]},
    SEEDED | {"logit_bias": {7: 4, 8: -4}},
    {"repetition_penalty": 1.3},
    SEEDED | {"presence_penalty": 1.0, "frequency_penalty": 0.5},
    SEEDED | {"allowed_token_ids": [4, 5, 6, 7], "stop_token_ids": [7], "min_tokens": 13},
    SEEDED | {"logit_bias": {2: 3}, "ignore_eos": False},
    {"max_tokens": 3},
    {"max_tokens": None},  # Up to the end of the context.
    SEEDED | {"logprobs": None},  # Alone, these two take the sampler's short way.
    SEEDED | {"logprobs": None, "top_k": 30, "top_p": 0.8},
]
REQUESTS = list(zip(prompts(len(SAMPLING)), SAMPLING, strict=True))
FEW = REQUESTS[0:12:4] + REQUESTS[11:12]
SQUEEZED = {"max_num_batched_tokens": 24, "max_num_seqs": 8, "block_size": 16}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_model(folder, "qwen3", AWQ, max_position_embeddings=160)
    return folder


@pytest.fixture(scope="module")
def expected(model):
    return without_drafts(model, [REQUESTS])


@pytest.mark.each_vllm
def test_every_sampling_option_alone_and_in_one_batch(model, expected):
    rounds = [*([each] for each in REQUESTS), REQUESTS]
    counted = assert_same(expected * 2, model, rounds, known=expected)
    assert 500 < counted["accepted"] < counted["drafted"]


def test_preemption_and_short_steps(model, expected):
    options = SQUEEZED | {"num_gpu_blocks_override": 14}
    assert assert_same(expected, model, [REQUESTS], known=expected, **options)["preempted"]


def test_lookup_by_default_and_several_answers_to_a_prompt(model):
    rounds = [REQUESTS, [(REQUESTS[0][0], SAMPLING[8] | {"n": 3})]]
    mode = {"logprobs_mode": "processed_logprobs"}
    counted = assert_same(without_drafts(model, rounds, **mode), model, rounds, **mode)
    assert counted["accepted"] < counted["drafted"]


def test_adapters(model, tmp_path):
    write_adapter(model, tmp_path, torch.arange(5))
    options = {"enable_lora": True, "adapters": [request_for(tmp_path), None] * 2}
    known = without_drafts(model, [FEW], **options)
    assert_same(known, model, [FEW], known=known, **options)


@pytest.mark.parametrize(
    ("family", "settings", "options"),
    [
        ("gemma3_text", OLDER["gemma3"][2], SQUEEZED),
        (*RECENT["gemma4"], {"dtype": "bfloat16"}),
        (*RECENT["gpt-oss"], {"kv_cache_dtype": "fp8", "max_model_len": 256}),
        (*RECENT["qwen3.5-moe"], {"dtype": "bfloat16"}),
        ("deepseek_v32", SPARSE, {}),
        ("qwen3_5_text", SMALL_STATE, {"tensor_parallel_size": 2}),
        pytest.param("llama", {}, {"tensor_parallel_size": 4}, marks=pytest.mark.slow),
    ],
)
def test_windows_experts_recurrent_states_and_ranks(tmp_path, family, settings, options):
    write_model(tmp_path, family, **settings)
    known = without_drafts(tmp_path, [FEW], **options)
    assert_same(known, tmp_path, [FEW], known=known, **options)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_recurrent_state_is_cached_and_restored_without_its_drafts(tmp_path, dtype):
    write_model(tmp_path, "qwen3_5_text", **SMALL_STATE, max_position_embeddings=512)
    edit_config(tmp_path, dtype=dtype)
    first = [(prompt, {"max_tokens": 200}) for prompt in prompts(4, 130)]
    known = without_drafts(tmp_path, [first], enable_prefix_caching=False)
    turns = [(each["prompt"] + each["tokens"][:170], {}) for each in known]
    known += without_drafts(tmp_path, [turns], enable_prefix_caching=False)
    squeeze = {"num_gpu_blocks_override": 32, "max_num_batched_tokens": 64, "max_num_seqs": 4}
    options = squeeze | {"enable_prefix_caching": True, "known": known}
    assert assert_same(known, tmp_path, [first, turns], **options)["preempted"]


def test_it_is_off_where_pytorch_could_change_a_bit(model):
    assert in_fork(run, model, [FEW], enforce_eager=True)[1]["drafted"] == 0
