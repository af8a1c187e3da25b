"""A trained model uses tools through the official client, on a server with no flag for them."""

import json

import pytest

from tests.support.tiny_server import tiny_server

pytestmark = pytest.mark.slow

NUMBERS = {"a": {"type": "integer"}, "b": {"type": "integer"}}
MULTIPLY = {
    "name": "multiply",
    "description": "Multiplies two numbers.",
    "parameters": {"type": "object", "properties": NUMBERS, "required": ["a", "b"]},
}


def agent_loop(client, streams, **request):
    """Returns the arguments of each call, and the last answer."""
    chat, asked = [{"role": "user", "content": "What is 123 times 457?"}], []
    request |= {"model": "tiny", "tools": [{"type": "function", "function": MULTIPLY}]}
    for _ in range(3):
        if streams:
            with client.chat.completions.stream(messages=chat, **request) as stream:
                message = stream.until_done().current_completion_snapshot.choices[0].message
        else:
            message = client.chat.completions.create(messages=chat, **request).choices[0].message
        if not message.tool_calls:
            return asked, message.content
        chat.append(message)
        for call in message.tool_calls:
            asked.append(numbers := json.loads(call.function.arguments))
            product = str(numbers["a"] * numbers["b"])
            chat.append({"role": "tool", "tool_call_id": call.id, "content": product})
    raise AssertionError(f"The model goes on calling: {chat}")


def test_granite_finishes_its_loop():
    """Left free, this model writes its arguments as JSON inside a string."""
    with tiny_server("ibm-granite/granite-4.0-350m", "--max-model-len", "1024") as server:
        for streams in (False, True):
            asked, answer = agent_loop(server.client(), streams, temperature=0, max_tokens=80)
            assert asked == [{"a": 123, "b": 457}]
            assert "56211" in answer.replace(",", "")
