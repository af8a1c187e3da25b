"""The option `draft`, and vLLM's own flag for speculation."""

import pytest

from tests.support.engine import refusal
from tests.support.families import SMALL_STATE, SPARSE
from tests.support.models import AWQ, write_model
from tests.support.speculation import assert_same, prompts, without_drafts

FIRST, SECOND, THIRD = prompts(3, 140)
# The prompts are longer than one of the draft model's passes, and the last goes on from the first.
ROUNDS = [
    [(FIRST, {})],
    [
        (SECOND, {"temperature": 1, "seed": 1}),
        (THIRD, {"temperature": 0.7, "top_p": 0.9, "seed": 2}),
    ],
    [([*FIRST, 20, 21], {"temperature": 1, "top_k": 9, "seed": 3})],
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_model(folder, "llama", AWQ)
    return folder


@pytest.fixture(scope="module")
def expected(model):
    return without_drafts(model, ROUNDS)


def test_a_model_guesses_its_own_tokens_at_any_temperature(model, expected):
    flag = {"model": str(model), "num_speculative_tokens": 4}
    counted = assert_same(expected, model, ROUNDS, speculative_config=flag)
    assert 70 < counted["accepted"] <= 160 * 4 / 5


def test_a_recurrent_draft_beside_two_ranks(tmp_path):
    write_model(tmp_path, "qwen3_5_text", **SMALL_STATE)
    split = {"tensor_parallel_size": 2}
    expected = without_drafts(tmp_path, ROUNDS, **split)
    counted = assert_same(expected, tmp_path, ROUNDS, lowbit={"draft": str(tmp_path)}, **split)
    assert counted["accepted"] > 70


@pytest.mark.slow
def test_a_draft_with_latent_and_sparse_attention(tmp_path):
    write_model(tmp_path, "deepseek_v32", **SPARSE)
    expected = without_drafts(tmp_path, ROUNDS)
    counted = assert_same(expected, tmp_path, ROUNDS, lowbit={"draft": str(tmp_path)})
    assert counted["accepted"] > 70


def test_a_draft_that_is_always_wrong_changes_nothing(model, expected, tmp_path):
    write_model(tmp_path, "qwen3", vocab_size=199, max_position_embeddings=170)
    assert_same(expected, model, ROUNDS, lowbit={"draft": str(tmp_path)})


def test_vllms_ngram_is_lookup(model, expected):
    flag = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 3}
    assert_same(expected, model, ROUNDS, speculative_config=flag)


def test_another_vocabulary_is_refused_by_name(model, tmp_path):
    write_model(tmp_path, vocab_size=300)
    message = refusal(model, lowbit={"draft": str(tmp_path)})
    assert f"{tmp_path} has another vocabulary" in message
    assert "300 tokens, not 200" in message


def test_what_cannot_work_is_refused(model):
    draft = {"draft": str(model)}
    assert "'speculation' is 'off'" in refusal(model, lowbit=draft | {"speculation": "off"})
    assert "no step plan" in refusal(model, lowbit=draft, enforce_eager=True)
    assert "'eagle'" in refusal(model, speculative_config={"method": "eagle", "model": "x"})
    assert "/no/such" in refusal(model, lowbit={"draft": "/no/such/draft.gguf"})
