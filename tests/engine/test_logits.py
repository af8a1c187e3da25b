"""Logits keep their precision, their ties break one way, and prompts are scored in small pieces."""

import pytest
import torch

from tests.support import engine
from tests.support.engine import as_tensor, generate, in_fork, runner_of
from tests.support.models import edit_tensors, write_model

PROMPT = list(range(3, 103))


def repeat_head_rows(tensors):
    head = tensors["lm_head.weight"]
    head[:] = head[:25].repeat(8, 1)


def answers(llm, *settings, prompts=None):
    from vllm import SamplingParams

    usual = {"temperature": 0, "max_tokens": 12, "ignore_eos": True, "detokenize": False}
    requests = [{"prompt_token_ids": tokens} for tokens in prompts or [PROMPT] * len(settings)]
    return llm.generate(requests, [SamplingParams(**usual | each) for each in settings])


def observe(model):
    llm = engine.start(
        model, dtype="bfloat16", logprobs_mode="raw_logits", max_num_batched_tokens=70
    )
    greedy, top_one = answers(llm, {"logprobs": -1}, {"temperature": 1, "top_k": 1, "seed": 1})
    five = {"logprobs": 5, "prompt_logprobs": 5}
    (alone,), (beside, _) = answers(llm, five), answers(llm, five, dict.fromkeys(five, 20))
    seen = {
        "logits": as_tensor(greedy.outputs[0].logprobs).numpy(),
        "tokens": [each.outputs[0].token_ids for each in (greedy, top_one)],
        "listed": [
            [list(row) for row in (*each.prompt_logprobs[1:], *each.outputs[0].logprobs)]
            for each in (alone, beside)
        ],
    }
    (whole,) = generate(llm, [PROMPT], max_tokens=1, prompt_logprobs=-1)
    model, rows = runner_of(llm).model, []
    compute_logits = model.compute_logits
    model.compute_logits = lambda hidden: rows.append(len(hidden)) or compute_logits(hidden)
    late = {"max_tokens": 1, "prompt_logprobs": -1, "prompt_logprob_start": 10}
    _, scored = answers(llm, {"max_tokens": 1}, late, prompts=[[7] * 150, PROMPT])
    scores = [as_tensor(each.prompt_logprobs[11:]).numpy() for each in (whole, scored)]
    return seen | {"rows": rows, "scores": scores}


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """From a model in which every logit ties with seven others."""
    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    write_model(folder)
    edit_tensors(folder, repeat_head_rows)
    return in_fork(observe, folder)


def test_logits_are_not_rounded_to_the_models_dtype(seen):
    logits = torch.from_numpy(seen["logits"])
    assert (logits.bfloat16().float() != logits).float().mean() > 0.99


def test_a_top_k_of_one_is_greedy(seen):
    assert seen["tokens"][0] == seen["tokens"][1]


def test_the_listed_tokens_do_not_depend_on_what_others_ask_for(seen):
    assert seen["listed"][0] == seen["listed"][1]


def test_only_the_rows_asked_for_are_scored_and_few_at_once(seen):
    assert (seen["scores"][0] == seen["scores"][1]).all()
    assert max(seen["rows"]) <= 32
    sampled_rows = 2 * 4  # At most two requests in each of four steps.
    assert sum(seen["rows"]) <= len(PROMPT) - 11 + sampled_rows
