"""What a client that was written for llama-server sends is honoured, or gets a 400."""

import json

import pytest

from tests.support.tiny_server import CHAT, tiny_server, write_tiny_chat_model

CONTEXT = 128
GREEDY = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
BOOLEAN = {"type": "boolean"}
# What llama-server's own page sends when no setting has been changed.
UNCHANGED = {
    **{"dynatemp_range": 0, "dynatemp_exponent": 1, "typical_p": 1, "mirostat": 0},
    **{"xtc_probability": 0, "xtc_threshold": 0.1, "dry_multiplier": 0, "dry_base": 1.75},
    **{"repeat_penalty": 1, "repeat_last_n": 64, "cache_prompt": True, "reasoning_format": "auto"},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with tiny_server(write_tiny_chat_model(tmp_path_factory.mktemp("model"), CONTEXT)) as server:
        yield server


def chat(server, **fields):
    answer = server.http.post("/v1/chat/completions", json=CHAT | fields)
    assert answer.status_code == 200, answer.text
    return answer.json()


def tokens(server, **fields):
    return chat(server, **GREEDY | {"max_tokens": 40} | fields)["choices"][0]["token_ids"]


def text(server, **fields):
    return chat(server, max_tokens=20, **fields)["choices"][0]["message"]["content"]


def test_n_predict_limits_the_answer_on_every_route(server):
    assert len(tokens(server, n_predict=7)) == 7
    assert chat(server, n_predict=-1, **GREEDY)["usage"]["total_tokens"] == CONTEXT
    for route, body, count in (
        ("/v1/completions", {"prompt": "a", **GREEDY}, "completion_tokens"),
        ("/v1/responses", {"input": "a", "temperature": 0}, "output_tokens"),
        ("/v1/messages", CHAT | {"model": "tiny", "temperature": 0}, "output_tokens"),
    ):
        assert server.http.post(route, json=body | {"n_predict": 2}).json()["usage"][count] == 2


def test_a_grammar_or_a_schema_binds_the_answer(server):
    assert text(server, grammar='root ::= "on" | "off"') in ("on", "off")
    assert isinstance(json.loads(text(server, json_schema=BOOLEAN)), bool)
    wanted = {"type": "json_object", "schema": BOOLEAN}
    assert isinstance(json.loads(text(server, response_format=wanted)), bool)


def test_the_penalty_and_the_biases_are_vllms(server):
    plain, penalized = tokens(server), tokens(server, repetition_penalty=0.1)
    assert tokens(server, repeat_penalty=0.1, repeat_last_n=-1) == penalized != plain
    assert tokens(server, repeat_penalty=0.1, repeat_last_n=0) == plain
    assert tokens(server, **UNCHANGED) == plain
    assert set(tokens(server, logit_bias=[[9, 100]])) == {9}
    assert plain[0] not in tokens(server, logit_bias=[[plain[0], False]])


def test_several_answers_with_their_probabilities(server):
    choices = chat(server, n_cmpl=2, n_probs=4)["choices"]
    assert [len(each["logprobs"]["content"][0]["top_logprobs"]) for each in choices] == [4, 4]


@pytest.mark.parametrize("stream", [False, True])
def test_what_cannot_be_honoured_is_a_400_that_names_the_field(server, stream):
    for fields in (
        {"mirostat": 2},
        {"typical_p": 0.9},
        {"dry_multiplier": 0.8},
        {"xtc_probability": "often"},
        {"samplers": ["temperature", "top_k"]},
        {"lora": [{"id": 0, "scale": 0.5}]},
        {"repeat_last_n": 64, "repeat_penalty": 1.1},
        {"grammar": 'root ::= "a"', "json_schema": BOOLEAN},
    ):
        answer = server.http.post("/v1/chat/completions", json=CHAT | fields | {"stream": stream})
        assert (answer.status_code, answer.json()["error"]["param"]) == (400, next(iter(fields)))
    answer = server.http.post("/v1/messages", json=CHAT | {"model": "tiny", "n_cmpl": 2})
    assert (answer.status_code, "n_cmpl" in answer.text) == (400, True)


def test_usage_reports_cached_tokens(server):
    body = {"prompt": list(range(10, 110)), "max_tokens": 1}
    usages = [server.http.post("/v1/completions", json=body).json()["usage"] for _ in range(2)]
    first, second = (each["prompt_tokens_details"]["cached_tokens"] for each in usages)
    assert first == 0
    assert 64 <= second < 100


def test_truncation_drops_the_oldest_turns_and_leaves_room_for_the_answer(server):
    def turn(number):
        return [{"role": "user", "content": f"Q{number}?"}, {"role": "assistant", "content": "A."}]

    turns = [message for number in range(30) for message in turn(number)][:-1]
    messages = [{"role": "system", "content": "Be kind."}, *turns]
    answer = chat(server, messages=messages, truncation="auto", **GREEDY | {"max_tokens": 40})
    read = server.http.post("/detokenize", json={"tokens": answer["prompt_token_ids"]}).json()
    assert read["prompt"].startswith("system: Be kind.<end>user: Q")
    assert read["prompt"].endswith("Q28?<end>assistant: A.<end>user: Q29?<end>")
    assert answer["usage"]["completion_tokens"] == 40

    body = {"input": messages, "truncation": "auto", "temperature": 0, "ignore_eos": True}
    assert server.http.post("/v1/responses", json=body).json()["usage"]["output_tokens"] >= 32
    body = {"prompt": "a b " * 500, "truncate_prompt_tokens": -1, "max_tokens": 30, **GREEDY}
    assert server.http.post("/v1/completions", json=body).json()["usage"]["completion_tokens"] == 30
