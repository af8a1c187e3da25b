"""A real chat model as one GGUF file, alone in a folder, over HTTP."""

import contextlib

import pytest

from tests.support.chat_model import write_chat_model
from tests.support.server import serve
from tests.support.tiny_server import forked_server


@contextlib.contextmanager
def forked(file, _):
    with forked_server(file) as server:
        yield server.client(), server.log


@contextlib.contextmanager
def by_the_command(file, log):
    with serve(file, log) as client:
        yield client, log


@pytest.mark.parametrize(
    ("kind", "served"),
    [("Q4_0", forked), pytest.param("Q8_0", by_the_command, marks=pytest.mark.slow)],
)
def test_it_answers_and_stops_at_the_end_of_its_turn(tmp_path, kind, served):
    file = tmp_path / "alone" / "model.gguf"
    original = write_chat_model(file, kind)
    messages = [{"role": "user", "content": "What is the capital of France? Café ☕ 巴黎"}]
    with served(file, tmp_path / "log") as (client, log_file):
        answer = client.chat.completions.create(
            model=file.stem if kind == "Q4_0" else str(file),
            messages=messages,
            temperature=0,
            max_tokens=200,
            extra_body={"return_token_ids": True},
        )
        log = log_file.read_text()
    assert "Paris" in answer.choices[0].message.content
    assert answer.choices[0].finish_reason == "stop"
    assert (
        answer.prompt_token_ids
        == original.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    )
    assert f"Model      {file} or model\n" in log
    alarms = [line for line in log.splitlines() if "WARNING" in line or "ERROR" in line]
    assert [line for line in alarms if "ulimit -n" not in line] == []
    assert list(file.parent.iterdir()) == [file]
