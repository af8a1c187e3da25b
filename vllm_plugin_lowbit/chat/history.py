"""Writes past calls into their turns, as the model did, for a template that drops them."""

import json
from typing import Any

from vllm_plugin_lowbit.chat.call_form import HERMES, Call
from vllm_plugin_lowbit.chat.dialect import Dialect
from vllm_plugin_lowbit.chat.template import Message


def with_past_calls(messages: list[Any], dialect: Dialect) -> list[Any]:
    if not dialect.drops_calls:
        return messages
    rewritten: list[Any] = []
    names: dict[str | None, str] = {}  # Of the tools, by the ids of the calls so far.
    for message in messages:
        if _has_calls(message):
            calls = [_call(made["function"]) for made in message["tool_calls"]]
            text = (dialect.calls or HERMES).write(calls, first_number=len(names))
            for made, call in zip(message["tool_calls"], calls, strict=True):
                names[made.get("id")] = call.name
            after = f"\n{text}" if message.get("content") else text
            message = _with_text_around(message, _dropped_reasoning(message, dialect), after)
            del message["tool_calls"]
        elif isinstance(message, dict) and message.get("tool_call_id", "") in names:
            message = {"name": names[message["tool_call_id"]]} | message
            if dialect.hides_results:  # The model would take it for a new question.
                message = _with_text_around(message, "<tool_response>\n", "\n</tool_response>")
        rewritten.append(message)
    return rewritten


def _dropped_reasoning(message: Message, dialect: Dialect) -> str:
    """Without it, the model would think the question over again, and repeat its call."""
    thought = message.get("reasoning") or message.get("reasoning_content")
    if not (dialect.thinking and dialect.drops_reasoning and isinstance(thought, str)):
        return ""
    return f"{dialect.thinking.opening}\n{thought}\n{dialect.thinking.closing}\n"


def _has_calls(message: Any) -> bool:
    """vLLM refuses calls of any other shape, and says why."""
    calls = message.get("tool_calls") if isinstance(message, dict) else None
    if not (calls and isinstance(calls, list) and message.get("role") == "assistant"):
        return False
    return all(isinstance(call, dict) and isinstance(call.get("function"), dict) for call in calls)


def _call(function: Message) -> Call:
    """Arguments that are no object count as none, as they do in vLLM."""
    arguments = function.get("arguments")
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (RecursionError, ValueError):
        arguments = None
    return Call(str(function.get("name")), arguments if isinstance(arguments, dict) else {})


def _with_text_around(message: Message, before: str, after: str) -> Message:
    content = message.get("content") or ""
    if isinstance(content, str):
        return message | {"content": before + content + after}
    # vLLM puts a line break between parts.
    first, last = ([{"type": "text", "text": t.strip()}] if t else [] for t in (before, after))
    return message | {"content": [*first, *content, *last]}
