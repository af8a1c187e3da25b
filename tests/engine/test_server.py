"""The real `vllm serve`, with a real chat model, over HTTP."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("server") / "log"


@pytest.fixture(scope="module")
def client(log):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("vllm"), "serve", MODEL, "--quantization", "lowbit"]
    with log.open("w") as output:
        server = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)],
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + 600
        while "Application startup complete" not in log.read_text():
            assert server.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.5)
        yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGTERM)
        server.wait(60)


def ask(client, question, **options):
    messages = [{"role": "user", "content": question}]
    return client.chat.completions.create(
        model=MODEL, messages=messages, temperature=0, **{"max_tokens": 30} | options
    )


def test_start_up_says_what_runs_and_warns_of_nothing_hopeless(client, log):
    lines = log.read_text().splitlines()
    (summary,) = (line for line in lines if "lowbit: format" in line)
    assert "int8 g128" in summary
    assert "CPU kernel with int8 activations" in summary
    warnings = [line for line in lines if "warning" in line.lower()]
    assert [line for line in warnings if "ulimit -n" not in line] == []  # That one has a fix.


def test_a_streamed_answer(client):
    stream = ask(client, "What is the capital of France?", stream=True)
    pieces = [chunk.choices[0].delta.content or "" for chunk in stream]
    assert len(pieces) > 3
    assert "Paris" in "".join(pieces)


def test_concurrent_answers(client):
    capitals = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Germany": "Berlin"}
    with ThreadPoolExecutor(8) as callers:
        answers = callers.map(
            lambda land: ask(client, f"What is the capital of {land}?"), [*capitals] * 2
        )
    for answer, capital in zip(answers, [*capitals.values()] * 2, strict=True):
        assert capital in answer.choices[0].message.content


def test_an_answer_in_a_json_schema(client):
    schema = {
        "type": "object",
        "properties": {"city": {"enum": ["Paris", "Rome"]}, "is_capital": {"type": "boolean"}},
        "required": ["city", "is_capital"],
        "additionalProperties": False,
    }
    wanted = {"type": "json_schema", "json_schema": {"name": "city", "schema": schema}}
    answer = ask(client, "Describe Paris in JSON.", response_format=wanted, max_tokens=60)
    parsed = json.loads(answer.choices[0].message.content)
    assert parsed["city"] == "Paris"
    assert isinstance(parsed["is_capital"], bool)
