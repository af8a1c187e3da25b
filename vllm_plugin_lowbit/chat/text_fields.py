"""Turns fields of the assistant's turns into text, for a template that takes nothing else."""

import json
from typing import Any

CONTENT, ARGUMENTS = "content", "arguments"
CHOICES = ((), (CONTENT,), (ARGUMENTS,), (CONTENT, ARGUMENTS))


def with_text_fields(turn: dict[str, Any], fields: tuple[str, ...]) -> dict[str, Any]:
    if turn["role"] != "assistant":
        return turn
    turn, parts = dict(turn), turn.get(CONTENT)
    if CONTENT in fields and isinstance(parts, list) and all("text" in part for part in parts):
        turn[CONTENT] = "\n".join(part["text"] for part in parts)
    if ARGUMENTS in fields and turn.get("tool_calls"):
        turn["tool_calls"] = [_with_json(call) for call in turn["tool_calls"]]
    return turn


def _with_json(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"][ARGUMENTS], ensure_ascii=False)
    return call | {"function": call["function"] | {ARGUMENTS: arguments}}
