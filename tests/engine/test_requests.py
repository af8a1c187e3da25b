"""No request kills the server or gets past its key. All share one server."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.support.extreme_values import extreme_values
from tests.support.tiny_server import CHAT, END, SECOND_END, tiny_server, write_tiny_chat_model

KEY = {"Authorization": "Bearer second"}
OPEN = {"/health", "/ping", "/metrics"}
BODIES = {
    "/v1/chat/completions": CHAT,
    "/v1/completions": {"prompt": "Hello", "max_tokens": 3},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 3},
    "/v1/messages": CHAT | {"model": "tiny"},
    "/inference/v1/generate": {"token_ids": [5, 6, 7], "sampling_params": {"max_tokens": 3}},
}
# These say what to answer, not how. Some could name media to fetch.
CONTENT = {"messages", "input", "system", "features", "content_parts", "parse_context"}
CONTENT |= {"previous_input_messages", "tools"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = write_tiny_chat_model(tmp_path_factory.mktemp("model"), context=64)
    flags = ["--api-key", "first", "second", "--root-path", "/proxy"]
    flags += ["--enable-scale-out", "--allowed-origins", '["http://127.0.0.1"]']
    flags += ["--log-level", "INFO"]  # It then lists the routes.
    # Development mode adds the routes that can do most harm.
    environment = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_CHAT_TEMPLATE_RENDER_TIMEOUT": "6"}
    with tiny_server(model, *flags, **environment) as server:
        yield server


def post(server, route, body):
    # A 500 closes its connection, which would fail the next request too.
    headers = KEY | {"Content-Type": "application/json", "Connection": "close"}
    return server.http.post(route, content=json.dumps(body), headers=headers)  # Lets NaN through.


def chat(server, **fields):
    return post(server, "/v1/chat/completions", CHAT | fields)


def test_every_route_but_three_asks_for_the_key(server):
    listed = re.findall(r"Route: (\S+), Methods: ([A-Z, ]*[A-Z])", server.log.read_text())
    routes = {(path, method) for path, methods in listed for method in methods.split(", ")}
    assert {"/invocations", "/tokenize", "/collective_rpc", *OPEN} <= {path for path, _ in routes}
    for path, method in routes | {("/tokenize", "OPTIONS"), ("/health/../tokenize", "POST")}:
        for root in ("", "/proxy"):
            for headers in ({}, {"Authorization": "Bearer wrong"}):
                answer = server.http.request(method, root + path, headers=headers)
                assert answer.status_code == (200 if path in OPEN else 401), (method, root, path)
    assert post(server, "/proxy/tokenize", {"prompt": "a"}).status_code == 200


def test_a_websocket_asks_for_the_key(server):
    address = f"ws://127.0.0.1:{server.http.base_url.port}/anything"
    for headers, status in (({}, 401), (KEY, 403)):  # Past the guard, there is no such route.
        with pytest.raises(InvalidStatus) as refusal:
            connect(address, additional_headers=headers, proxy=None)
        assert refusal.value.response.status_code == status


def test_a_browser_may_ask_before_it_sends_the_key(server):
    headers = {"Origin": "http://127.0.0.1", "Access-Control-Request-Method": "POST"}
    assert server.http.options("/tokenize", headers=headers).status_code == 200


def schema(document):
    return {"structured_outputs": {"json": document}}


def chain_of_references(length):
    links = {str(i): {"anyOf": [{"$ref": f"#/$defs/{i + 1}"}]} for i in range(length)}
    return {"$defs": links | {str(length): {"type": "null"}}, "$ref": "#/$defs/0"}


REFUSED = [
    ("logit_bias", {"logit_bias": dict.fromkeys(map(str, range(1025)), 1)}),
    ("logit_bias", {"logit_bias": {"5": float("nan")}}),
    ("allowed_token_ids", {"allowed_token_ids": list(range(1025))}),
    ("allowed_token_ids", {"allowed_token_ids": [2**31]}),
    ("stop_token_ids", {"stop_token_ids": list(range(4, 132))}),
    ("stop_token_ids", {"stop_token_ids": list(range(4, 131)), "min_tokens": 1}),
    ("repetition_penalty", {"repetition_penalty": 1e39}),
    ("repetition_penalty", {"repetition_penalty": 1e-46}),
    ("top_p", {"top_p": 1e-46}),
    ("top_k", {"top_k": 2**70}),
    ("seed", {"seed": 2**63 - 1, "n": 2}),
    ("min_tokens", {"allowed_token_ids": [END, SECOND_END], "min_tokens": 3}),
    ("bad_words", {"allowed_token_ids": [END], "bad_words": ["<end>"]}),
    ("bad_words", {"allowed_token_ids": [1], "bad_words": ["<start><start>"]}),
    ("allowed_token_ids", schema({"type": "boolean"}) | {"allowed_token_ids": [5]}),
    ("allowed_token_ids", schema({"type": "null"}) | {"allowed_token_ids": [5], "logprobs": True}),
    ("allowed_token_ids", {"structured_outputs": {"choice": ["<pad>"]}, "allowed_token_ids": [5]}),
    ("structured_outputs", schema({"$ref": "#"})),
    ("structured_outputs", schema({"allOf": [{"$ref": "#"}]})),
    ("structured_outputs", schema(chain_of_references(20_000))),
    ("structured_outputs", schema({"type": "string", "pattern": "(" * 50_000 + ")" * 50_000})),
    ("structured_outputs", {"structured_outputs": {"grammar": "root ::= root"}}),
]


@pytest.mark.each_vllm
@pytest.mark.parametrize("stream", [False, True])
def test_a_request_past_a_limit_is_a_400_that_names_the_field(server, stream):
    for field, fields in REFUSED:
        answer = chat(server, stream=stream, **fields)
        assert answer.status_code == 400, (field, answer.text)
        assert field in answer.json()["error"]["message"]
    for route in ("/v1/completions", "/v1/responses", "/v1/messages"):
        answer = post(server, route, BODIES[route] | {"top_k": 2**70, "stream": stream})
        assert answer.status_code == 400, (route, answer.text)
        assert "top_k" in answer.json()["error"]["message"]


def test_a_request_at_a_limit_is_answered(server):
    tree = {"type": "object", "properties": {"child": {"$ref": "#"}}}
    for fields in (
        {"logit_bias": dict.fromkeys(map(str, range(1024)), 1)},
        {"allowed_token_ids": list(range(1024))},
        {"stop_token_ids": list(range(4, 131))},
        {"stop_token_ids": list(range(4, 130)), "min_tokens": 1},
        {"seed": 2**63 - 2, "n": 2},
        {"allowed_token_ids": [1], "bad_words": ["<start><start>"], "max_tokens": 1},
        schema(tree),
        schema(chain_of_references(500)),
    ):
        assert chat(server, **fields).status_code == 200, fields
    for penalty in (1e-16, 1e16):
        extreme = {"repetition_penalty": penalty, "temperature": 0.01, "logit_bias": {"9": -100}}
        answer = chat(server, allowed_token_ids=[9], return_token_ids=True, **extreme)
        assert answer.json()["choices"][0]["token_ids"] == [9, 9, 9]


def test_a_message_that_lacks_a_key_is_answered_or_told_which(server):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    for key, message in (
        ("content", {"role": "user"}),
        ("content", {"role": "user", "content": None}),
        ("content", {"role": "assistant", "tool_calls": [call]}),
        ("content", {"role": "tool", "tool_call_id": "1"}),
        ("role", {"content": "Hello"}),
        ("text", {"role": "user", "content": [{"type": "text"}]}),
        ("function", {"role": "assistant", "content": "", "tool_calls": [{"id": "1"}]}),
        ("name", {"role": "assistant", "content": "", "tool_calls": [call | {"function": {}}]}),
    ):
        answer = chat(server, messages=[message])
        is_named = answer.status_code == 400 and key in answer.json()["error"]["message"]
        assert answer.status_code == 200 or is_named, (message, answer.text)


def test_a_template_that_spins_is_stopped(server):
    answer = chat(server, messages=[{"role": "user", "content": "spin"}])
    assert answer.status_code == 400
    assert "chat template was stopped" in answer.text
    first = server.family[0]
    assert first.cpu_percent(interval=0.5) < 20
    assert chat(server).status_code == 200


def extreme_requests(description):
    """Each value of each field alone, and then mixtures of them."""
    draw, definitions = random.Random(0), description["components"]["schemas"]
    for route, body in BODIES.items():
        model = description["paths"][route]["post"]["requestBody"]["content"]["application/json"]
        fields = definitions[model["schema"]["$ref"].rpartition("/")[2]]["properties"]
        changes = [
            {name: value}
            for name in sorted(fields.keys() - CONTENT)
            for value in extreme_values(fields[name], definitions)
            if value is not None
        ]
        assert {"top_k", "sampling_params"} & {name for change in changes for name in change}
        yield route, [body | {"stream": draw.random() < 0.3} | change for change in changes]


def has_failed(answer):
    return answer.status_code >= 500 or re.search(r'"code": ?5\d\d', answer.text)


def test_every_field_at_and_past_its_limits_gets_an_answer_or_a_4xx(server):
    description = server.http.get("/openapi.json", headers=KEY).json()
    draw, failures = random.Random(0), []

    def accepted(route, bodies):
        with ThreadPoolExecutor(8) as callers:
            answers = list(callers.map(lambda body: post(server, route, body), bodies))
        pairs = list(zip(bodies, answers, strict=True))
        failures.extend(
            f"{route} {body!a:.300} {answer.text[-200:]}"
            for body, answer in pairs
            if has_failed(answer)
        )
        return [body for body, answer in pairs if answer.status_code == 200]

    for route, bodies in extreme_requests(description):
        sound = accepted(route, bodies)
        assert len(sound) > 20, (route, failures[:5])
        accepted(route, [mixed(BODIES[route], draw.sample(sound, 6)) for _ in range(100)])
    assert not failures, "\n".join(failures)
    assert chat(server).status_code == 200


def mixed(base, bodies):
    """What each of `bodies` changes, all at once."""
    mixture = dict(base)
    for body in bodies:
        for name, value in body.items():
            if name == "sampling_params":
                mixture[name] = mixture[name] | value
            elif value != base.get(name):
                mixture[name] = value
    return mixture
