"""The real `vllm serve`, with a real chat model, over HTTP."""

import json
import math
import re
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.families import SPARSE
from tests.support.models import BLOCK_FP8, DEEPSEEK, write_model
from tests.support.server import held_bytes, serve
from tests.support.tiny_server import forked_server
from vllm_plugin_lowbit.cli import main

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHORT_NAME = "SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("server") / "log"


@pytest.fixture(scope="module")
def client(log):
    with serve(MODEL, log) as client:
        yield client


def ask(client, question, **options):
    messages = [{"role": "user", "content": question}]
    return client.chat.completions.create(
        model=SHORT_NAME, messages=messages, temperature=0, **{"max_tokens": 30} | options
    )


def test_start_up_says_what_runs_in_a_few_lines_and_warns_of_nothing(client, log):
    lines = log.read_text().splitlines()
    rows = dict(re.findall(r"  ([A-Z][a-z]+)  +(.*)", "\n".join(lines)))
    assert rows["Model"] == f"{MODEL} or {SHORT_NAME}"
    assert rows["Format"].startswith("floats, rounded on load (")
    assert rows["Drafts"].startswith("speculation is on")
    assert re.search(r"int8 g128.*CPU kernel with int8 activations.* threads?$", rows["Format"])
    assert rows["Context"].startswith("8,192 tokens")
    assert float(rows["Memory"].partition(" MiB of matrices")[0]) == pytest.approx(158, abs=1)
    assert f"{rows['Address']}/v1/" == str(client.base_url)
    assert len(lines) < 25, lines
    warnings = [line for line in lines if re.search(r"(?i)warning|^W\d{4} |cuda|gpu", line)]
    assert [line for line in warnings if "ulimit -n" not in line] == []  # That one has a fix.


def test_the_engine_shares_the_servers_memory_and_inspect_foresees_the_total(client, capsys):
    (server,) = (each for each in psutil.Process().children() if MODEL in each.cmdline())
    family = [server, *server.children(recursive=True)]
    assert main(["inspect", MODEL, "--json"]) == 0
    foreseen = json.loads(capsys.readouterr().out)["total_bytes"]
    assert held_bytes(family) == pytest.approx(foreseen, rel=0.15)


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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings", "dtype"),
    [("deepseek_v32", SPARSE, "bfloat16"), ("deepseek_v3", DEEPSEEK, "float16")],
)
def test_block_fp8_deepseek_on_two_ranks_with_dummy_weights(tmp_path, family, settings, dtype):
    write_model(tmp_path, family, BLOCK_FP8, **settings)
    (tmp_path / "model.safetensors").unlink()
    flags = f"-tp 2 --load-format dummy --enforce-eager --skip-tokenizer-init --dtype {dtype}"
    with forked_server(tmp_path, *flags.split(), "--return-tokens-as-token-ids") as server:
        request = {"prompt": [5, 6, 7] * 9, "max_tokens": 5, "logprobs": 1, "ignore_eos": True}
        (choice,) = server.http.post("/v1/completions", json=request).json()["choices"]
        server.process.terminate()
        assert server.exit_status() == 0
    logprobs = choice["logprobs"]["token_logprobs"]
    assert len(logprobs) == 5
    assert all(math.isfinite(value) and -100 < value <= 0 for value in logprobs)
