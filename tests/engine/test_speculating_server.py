"""A trained model behind the real server, which drafts with a GGUF of itself in four bits."""

import json
import re

import pytest

from tests.support.chat_model import MODEL, write_chat_model
from tests.support.tiny_server import forked_server

pytestmark = pytest.mark.slow

TEXT = "The ferry leaves Oban at nine, calls at Craignure, and is back in Oban before noon."
COPY = [{"role": "user", "content": f"Repeat this exactly, twice: {TEXT} {TEXT}"}]
SCHEMA = {
    "type": "object",
    "properties": {"sentence": {"const": TEXT}, "port": {"enum": ["Oban", "Craignure"]}},
    "required": ["sentence", "port"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "note", "parameters": SCHEMA}}
REQUESTS = [
    {},
    {"stop": ["Craig"]},
    {"temperature": 0.7, "seed": 1, "extra_body": {"bad_words": ["at Craignure", "before noon"]}},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}},
    {"extra_body": {"structured_outputs": {"regex": r"The ferry leaves [A-Z][a-z]+ at \d\."}}},
    {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "note"}}},
]


def streamed(client, **settings):
    usual = {"temperature": 0, "max_tokens": 48, "logprobs": True, "top_logprobs": 2}
    chunks = client.chat.completions.create(
        model=MODEL, messages=COPY, stream=True, **usual | settings
    )
    choices = [chunk.choices[0] for chunk in chunks]
    calls = [call.function.arguments or "" for c in choices for call in c.delta.tool_calls or ()]
    text = "".join(choice.delta.content or "" for choice in choices) + "".join(calls)
    logprobs = [entry for c in choices if c.logprobs for entry in c.logprobs.content]
    return text, logprobs, choices[-1].finish_reason


def answers_and_metrics(**options):
    flags = ["--additional-config", json.dumps({"lowbit": options}), "--max-model-len=512"]
    flags += ["--enable-auto-tool-choice", "--tool-call-parser=hermes"]
    with forked_server(MODEL, *flags) as server:
        answers = [streamed(server.client(), **settings) for settings in REQUESTS]
        return answers, server.http.get("/metrics").text


def test_streams_grammars_and_tools_are_the_same_and_drafts_are_counted(tmp_path):
    write_chat_model(draft := tmp_path / "draft" / "model.gguf", "Q4_0")
    expected, _ = answers_and_metrics(speculation="off")
    answers, metrics = answers_and_metrics(draft=str(draft))
    assert answers == expected
    assert json.loads(answers[3][0])["sentence"] == TEXT
    accepted = re.search(r"^vllm:spec_decode_num_accepted_tokens_total\S* (.+)", metrics, re.M)
    assert float(accepted[1]) > 10
