"""Who may reach a server, and how much a request may hold."""

import json
import os
import random
import re
from argparse import Namespace

import psutil
import pytest

from tests.support.engine import in_fork
from tests.support.server import peak_growth
from tests.support.tiny_server import CHAT, tiny_server, write_tiny_chat_model

pytestmark = pytest.mark.each_vllm

ROUTE, JSON = "/v1/chat/completions", {"Content-Type": "application/json"}
NAMED = "https://friend.example"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = write_tiny_chat_model(tmp_path_factory.mktemp("model"))
    with tiny_server(model, "--allowed-origins", json.dumps([NAMED])) as server:
        yield server


def settled_flags():
    """Only parses them, so that no test listens beyond loopback."""
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    command = ServeSubcommand()
    parser = command.subparser_init(FlexibleArgumentParser().add_subparsers())
    os.environ["VLLM_USE_RUST_FRONTEND"] = "auto"
    given = [], ["--api-key", ""], ["--grpc"], ["--api-key", "key"], ["--host", "0.0.0.0"]
    hosts = [parser.parse_args(["a/b", *flags]).host for flags in given]
    os.environ["VLLM_API_KEY"] = "key"
    return [*hosts, parser.parse_args(["a/b"]).host], os.environ["VLLM_USE_RUST_FRONTEND"]


def test_only_a_key_or_a_host_opens_the_server_and_rust_is_never_chosen():
    assert in_fork(settled_flags) == (["127.0.0.1"] * 3 + [None, "0.0.0.0", None], "0")


def test_foreign_pages_and_names_are_refused(server):
    def status(**headers):
        return server.http.post(ROUTE, json=CHAT, headers=headers).status_code

    for origin in ("http://localhost:3000", "http://[::1]", "tauri://localhost", NAMED):
        assert status(origin=origin) == 200
    for origin in ("https://pages.example", "null", "http://localhost.example", "http://[", ""):
        assert status(origin=origin) == 403
    assert status(host="localhost:1") == status(host="friend.example") == 200
    assert status(host="pages.example") == status(host="pages.example", origin=NAMED) == 403
    preflight = {"Origin": "https://pages.example", "Access-Control-Request-Method": "POST"}
    answer = server.http.options("/health", headers=preflight)
    assert answer.status_code == 403
    assert "--allowed-origins" in answer.json()["error"]["message"]
    assert re.search(r"Clients +this machine only; --host 0\.0\.0\.0", server.log.read_text())


def refused_among(cases):
    from vllm_plugin_lowbit.serving.server.access import obstacle

    usual = {"host": "0.0.0.0", "uds": None, "api_key": None, "allowed_origins": []}
    return [bool(obstacle(*headers, Namespace(**usual | flags))) for *headers, flags in cases]


def test_what_the_users_own_flags_open():
    key, name, address = {"api_key": ["key"]}, "box.example:8000", "192.168.1.5:8000"
    answered = [
        (None, name, {}),
        (f"http://{address}", address, {}),
        (f"http://{name}", name, key),
        (None, name, key | {"host": "127.0.0.1"}),
        (None, name, {"host": "127.0.0.1", "uds": "socket"}),
        ("null", name, {"host": "127.0.0.1", "allowed_origins": ["*"]}),
    ]
    refused = [(f"http://{name}", name, {}), (NAMED, name, key), (None, name, {"host": "::1"})]
    assert in_fork(refused_among, answered + refused) == [False] * 6 + [True] * 3


def test_a_request_past_a_limit_is_refused_unread(server):
    def pieces(start, piece):
        yield start
        yield from (piece * (1_000_000 // len(piece)) for _ in range(120))

    with peak_growth(psutil.Process(server.process.pid)) as growth:
        for route, body, limit in (
            (ROUTE, b" " * 50_000_001, "50,000,000 bytes"),
            ("/tokenize", pieces(b'{"prompt": "', b"[a,"), "50,000,000 bytes"),
            ("/invocations", pieces(b'{"prompt": [', b"1,"), "JSON values"),
            (ROUTE, pieces(b'{"messages": [', b"{},"), "JSON strings, arrays and objects"),
        ):
            answer = server.http.post(route, content=body, headers=JSON | {"Origin": NAMED})
            assert answer.status_code == 413
            assert limit in answer.json()["error"]["message"]
            assert answer.headers["access-control-allow-origin"] == NAMED
    assert growth() < 100e6
    padded = (bytes([byte]) for byte in json.dumps(CHAT | {"note": '[{"\\' * 9}).encode())
    assert server.http.post(ROUTE, content=padded, headers=JSON).status_code == 200


def test_a_request_that_is_faulty_throughout_gets_a_short_answer(server):
    with peak_growth(psutil.Process(server.process.pid)) as growth:
        for route, body in (
            (ROUTE, {"messages": [{}] * 20_000}),
            ("/invocations", {"messages": [1] * 20_000}),
            ("/v1/messages", CHAT | {"model": "tiny", "messages": [{}] * 20_000}),
            ("/v1/completions", {"prompt": [0.5] * 50_000}),
        ):
            assert server.http.post(route, json=body).status_code == 400
    assert growth() < 100e6
    assert server.http.post(ROUTE, json=CHAT | {"allowed_token_ids": [*range(999)]}).is_success


def tallies(text):
    from vllm_plugin_lowbit.serving.server.body_limit import Tally

    found = set()
    for size in range(1, 9):
        tally = Tally()
        for start in range(0, len(text), size):
            tally.add(text[start : start + size])
        found.add((tally.values, tally.texts_and_objects))
    return found


def test_what_strings_hold_is_not_counted_however_it_arrives():
    draw = random.Random(0)
    texts = ["".join(draw.choices('\\"[{,a', k=9)) for _ in range(100)]
    assert in_fork(tallies, json.dumps([[text, 1] for text in texts]).encode()) == {(199, 201)}
    ((values, _),) = in_fork(
        tallies, json.dumps(["\u2200", *[1] * 9], ensure_ascii=False).encode("utf-16")
    )
    assert values == 9


def test_a_long_chat_that_is_to_be_truncated_costs_what_is_kept(server):
    def prompt(repeats):
        messages = [{"role": "user", "content": "Some words. " * repeats}]
        body = CHAT | {"messages": messages, "truncation": "auto", "return_token_ids": True}
        return server.http.post(ROUTE, json=body).json()["prompt_token_ids"]

    with peak_growth(psutil.Process(server.process.pid)) as growth:
        assert prompt(400_000) == prompt(100)
    assert growth() < 100e6


def test_llama_servers_random_seed(server):
    body = CHAT | {"seed": 2**32 - 1, "max_tokens": 12, "ignore_eos": True}
    first, second = (server.http.post(ROUTE, json=body).json()["choices"] for _ in range(2))
    assert first != second
