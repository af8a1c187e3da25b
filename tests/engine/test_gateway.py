"""`lowbit serve`, with tiny models."""

import json
import random
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.models import write_model
from tests.support.tiny_server import CHAT, forked_gateway, forked_server, write_tiny_chat_model

SMALL = "--enforce-eager", "--max-num-seqs=1", "--kv-cache-memory-bytes=20000000"
SMALL += ("--no-enable-prefix-caching",)  # Without a plan, it could change a bit.
ROOM_FOR_TWO = "--memory-gb=0.8"
ENDLESS = {"prompt": "a", "max_tokens": 30_000, "ignore_eos": True}
KEY = {"Authorization": "Bearer secret"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Three models whose answers differ."""
    folder = tmp_path_factory.mktemp("models")
    for number, name in enumerate("abc"):
        config = write_tiny_chat_model(folder / name, 32_768) / "config.json"
        config.write_text(
            json.dumps(json.loads(config.read_text()) | {"rms_norm_eps": 9.0**-number})
        )
    return folder


def states(gateway):
    return gateway.http.get("/health").json()["models"]


def eventually(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def metric(gateway, name, model):
    families = text_string_to_metric_families(gateway.http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return sum(sample.value for sample in samples if sample.labels["model_name"] == model)


def chat(gateway, model, **options):
    return gateway.http.post("/v1/chat/completions", json=CHAT | {"model": model}, **options)


def server_of(gateway, model):
    log = gateway.log.read_text()
    return psutil.Process(int(log.rpartition(f"({model} pid=")[2].partition(")")[0]))


def answer(client, model, seed):
    options = {"model": model, "prompt": f"Text {seed}", "seed": seed, "logprobs": 1}
    chunks = client.completions.create(**options, max_tokens=8, stream=seed % 2 == 1)
    parts = [chunk.choices[0] for chunk in (chunks if seed % 2 else [chunks])]
    return "".join(x.text for x in parts), [y for x in parts for y in x.logprobs.token_logprobs]


@pytest.mark.each_vllm
def test_a_soak_with_room_for_two_of_three_gives_the_lone_servers_answers(folder):
    expected = {}
    for name in "abc":
        with forked_server(folder / name, *SMALL, f"--served-model-name={name}") as alone:
            expected |= {(name, seed): answer(alone.client(), name, seed) for seed in range(4)}
    assert len({repr(expected[name, 0]) for name in "abc"}) == 3
    asked = random.Random(0).choices(list(expected), k=40)
    with forked_gateway(folder, ROOM_FOR_TWO, *SMALL) as gateway:

        def ask(request):
            found = answer(gateway.client(), *request)
            assert list(states(gateway).values()).count("running") <= 2
            return found

        with ThreadPoolExecutor(10) as callers:
            assert list(callers.map(ask, asked)) == [expected[request] for request in asked]
        assert sum(metric(gateway, "lowbit:model_starts_total", name) for name in "abc") > 3


def test_the_least_recently_used_stops_but_never_one_that_answers(folder):
    with forked_gateway(folder, ROOM_FOR_TWO, *SMALL) as gateway:
        assert states(gateway) == dict.fromkeys("abc", "stopped")
        request = ENDLESS | {"model": "a", "stream": True}
        with gateway.http.stream("POST", "/v1/completions", json=request) as stream:
            lines = stream.iter_lines()
            assert chat(gateway, "b").is_success
            assert chat(gateway, "c").is_success
            assert states(gateway) == {"a": "running", "b": "stopped", "c": "running"}
            assert next(lines).startswith("data: {")
            assert metric(gateway, "vllm:num_requests_running", "a") == 1
        # With one sequence at a time, these pass only if hanging up has ended the one before.
        with pytest.raises(httpx.ReadTimeout):
            gateway.http.post("/v1/completions", json=ENDLESS | {"model": "a"}, timeout=1)
        assert chat(gateway, "a", timeout=10).is_success
        assert chat(gateway, "b").is_success
        assert states(gateway) == {"a": "running", "b": "running", "c": "stopped"}


def test_a_model_that_cannot_start_or_dies_fails_alone_and_comes_back(folder, tmp_path):
    broken = shutil.copytree(folder / "b", tmp_path / "b")
    (broken / "model.safetensors").write_bytes(b"")
    with forked_gateway(folder / "a", broken, *SMALL) as gateway:
        assert chat(gateway, "a").is_success
        refusal = chat(gateway, "b")
        assert (refusal.status_code, "is truncated or damaged" in refusal.text) == (503, True)
        assert states(gateway)[str(broken)] == "failed"
        shutil.copy(folder / "b/model.safetensors", broken)
        eventually(lambda: chat(gateway, "b").is_success)
        for victim_of in (lambda server: server.children()[-1], lambda server: server):
            options = {"model": "b", "stream": True, "extra_body": ENDLESS}
            chunks = gateway.client().completions.create(prompt="a", **options)
            victim_of(server_of(gateway, broken)).kill()
            with pytest.raises(openai.APIError, match=r"Engine|had an error|has died"):
                list(chunks)
            assert chat(gateway, "a").is_success
            eventually(lambda: chat(gateway, "b").is_success)
        assert metric(gateway, "lowbit:model_starts_total", str(folder / "a")) == 1


@pytest.mark.each_vllm
def test_the_port_has_a_servers_guards_and_starts_only_listed_models(folder):
    limit = '--additional-config={"lowbit": {"request_mb": 1}}'
    with forked_gateway(folder, *SMALL, limit, VLLM_API_KEY="secret") as gateway:
        http, route = gateway.http, "/v1/chat/completions"
        assert chat(gateway, "a").status_code == http.get("/v1/models").status_code == 401
        assert http.post("/health", json={"model": "a"}).status_code == 405
        foreign = KEY | {"Origin": "https://pages.example"}
        assert chat(gateway, "a", headers=foreign).status_code == 403
        assert chat(gateway, "a" * 1_000_000, headers=KEY).status_code == 413
        for name in (str(folder / "a"), "HuggingFaceTB/SmolLM2-135M-Instruct", "../a", ["a"]):
            assert chat(gateway, name, headers=KEY).status_code == 404
        assert "Choose from: a, b, c." in chat(gateway, None, headers=KEY).text
        for body in (b"{", b"[" * 3000, b"\xff"):
            assert http.post(route, content=body, headers=KEY).status_code == 400
        assert set(states(gateway).values()) == {"stopped"}
        listed = http.get("/v1/models", headers=KEY).json()["data"]
        assert [card["id"] for card in listed] == ["a", "b", "c"]
        refusal = http.post(route, json=CHAT | {"model": "a", "temperature": -1}, headers=KEY)
        assert (refusal.status_code, "temperature" in refusal.text) == (400, True)
        server = server_of(gateway, "a")
        assert not [x for x in server.net_connections("tcp") if x.laddr.port == http.base_url.port]
        (private,) = gateway.temporary.glob("lowbit-*/")
        assert private.stat().st_mode & 0o077 == 0


def test_an_idle_model_stops_and_one_too_large_is_refused(folder, tmp_path):
    write_model(tmp_path / "b")
    listing = tmp_path / "models.toml"
    listing.write_text(
        f'[[models]]\nmodel = "{folder}/a"\nnames = ["chat", "gpt"]\nflags.max-model-len = 100\n'
        '[[models]]\nmodel = "b"\n'
        "flags = { kv-cache-memory-bytes = 2000000000, skip-tokenizer-init = true }\n"
    )
    with forked_gateway(listing, "--idle-seconds=1", ROOM_FOR_TWO, "--enforce-eager") as gateway:
        assert "Raise --memory-gb" in chat(gateway, "b").text
        request = {"model": "gpt", "prompt": "a"}
        assert gateway.http.post("/tokenize", json=request).json()["max_model_len"] == 100
        server = server_of(gateway, "chat")
        eventually(lambda: states(gateway)["chat"] == "stopped")
        assert not server.is_running()


@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_no_process_or_file_outlives_the_command(folder, ending):
    with forked_gateway(folder / "a", *SMALL) as gateway:
        options = {"model": "a", "prompt": "a", "max_tokens": 300, "stream": True}
        chunks = gateway.client().completions.create(**options, extra_body={"ignore_eos": True})
        gateway.family += gateway.family[0].children(recursive=True)
        getattr(gateway.process, ending)()
        if ending == "terminate":
            assert list(chunks)[-1].choices[0].finish_reason == "length"
        assert gateway.exit_status() == {"terminate": 0, "kill": -9}[ending]
        assert gateway.files_left() == []
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", gateway.http.base_url.port))
