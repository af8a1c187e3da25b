"""Reasoning and a tool call over HTTP, from a tiny Qwen3.5 whose weights spell out one answer."""

import itertools
import json

import pytest

from tests.support.families import LINEAR_ATTENTION
from tests.support.models import edit_tensors, write_model
from tests.support.tiny_server import forked_server
from tests.support.vision_models import byte_tokenizer

REASONING = "They ask about Oslo."
CALL = "\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n"
# Each is one token, after which the model gives the next.
SCRIPT = ["<think>", REASONING, "</think>", "<tool_call>", CALL, "</tool_call>", "<eos>"]
TEMPLATE = "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% endfor %}<think>"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
REQUEST = {
    "messages": [{"role": "user", "content": "Is it cold in Oslo?"}],
    "tools": [{"type": "function", "function": {"name": "weather", "parameters": CITY}}],
    "temperature": 0,
    "max_tokens": 20,
    "model": "scripted",
}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("model"), byte_tokenizer({})
    tokenizer.add_tokens(SCRIPT[:-1])
    tokenizer.chat_template = TEMPLATE
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 512}
    write_model(folder, "qwen3_5_text", **LINEAR_ATTENTION, **sizes)
    tokenizer.save_pretrained(folder)

    def teach(tensors):
        for token, following in itertools.pairwise(tokenizer.convert_tokens_to_ids(SCRIPT)):
            tensors["lm_head.weight"][following] = tensors["model.embed_tokens.weight"][token]

    edit_tensors(folder, teach)
    flags = "--reasoning-parser qwen3 --enable-auto-tool-choice --tool-call-parser qwen3_coder"
    with forked_server(folder, "--served-model-name=scripted", *flags.split()) as server:
        yield server.client()


def test_a_whole_answer(client):
    (choice,) = client.chat.completions.create(**REQUEST).choices
    (call,) = choice.message.tool_calls
    assert (choice.message.reasoning, choice.finish_reason) == (REASONING, "tool_calls")
    assert (call.function.name, json.loads(call.function.arguments)) == (
        "weather",
        {"city": "Oslo"},
    )


def test_a_streamed_answer(client):
    deltas = [c.choices[0].delta for c in client.chat.completions.create(**REQUEST, stream=True)]
    calls = [call.function for delta in deltas for call in delta.tool_calls or ()]
    assert "".join(getattr(delta, "reasoning", None) or "" for delta in deltas) == REASONING
    assert calls[0].name == "weather"
    assert json.loads("".join(call.arguments or "" for call in calls)) == {"city": "Oslo"}
