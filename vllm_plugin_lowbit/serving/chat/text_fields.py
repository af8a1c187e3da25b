"""Turns fields of the assistant's past turns into text, for a template that takes nothing else.

vLLM gives a call's arguments as an object, and guesses from a template's source whether to give
content as a list of parts.
"""

import json
from collections.abc import Callable
from typing import Any

from vllm.config import ModelConfig

from vllm_plugin_lowbit.serving.ownership import notes_on
from vllm_plugin_lowbit.serving.requests.template_deadline import render_in_time

CONTENT, ARGUMENTS = "content", "arguments"
CHOICES = ((), (CONTENT,), (ARGUMENTS,), (CONTENT, ARGUMENTS))


def safe_apply_chat_template(
    stock: Callable, model_config: ModelConfig, tokenizer: Any, conversation: list, **kwargs: Any
) -> Any:
    if fields := notes_on(model_config).text_fields:
        conversation = [_with_text(turn, fields) for turn in conversation]
    return render_in_time(stock, model_config, tokenizer, conversation, **kwargs)


def _with_text(turn: dict[str, Any], fields: tuple[str, ...]) -> dict[str, Any]:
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
