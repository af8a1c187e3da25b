"""From the layouts that training sets come in to a request's `messages` and `tools`."""

import json
from typing import Any

from vllm_plugin_lowbit.hf.chat_schema import Chat
from vllm_plugin_lowbit.hf.table_nulls import without_nulls, without_unset_arguments

Fields = dict[str, Any]

LAYOUTS = (
    '"messages"; "conversations" (ShareGPT); "instruction" with "output" (Alpaca); or "prompt" '
    'with "completion"'
)
SPEAKERS = {
    "human": "user",
    **dict.fromkeys(("gpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "function"), "tool"),
}


def chat_in(record: Any, is_of_table: bool) -> tuple[Chat, set[str]]:
    """Also returns the keys that it has not read."""
    if not isinstance(record, dict):
        raise ValueError(f"it is no object. It needs the keys {LAYOUTS}")
    rest = {key: value for key, value in record.items() if value is not None}
    messages = _take_messages(rest)
    if system := rest.pop("system", None):
        if not any(_is_system(first) for first in messages[:1]):
            messages.insert(0, {"role": "system", "content": system})
        elif messages[0].get("content") != system:
            raise ValueError('"system" differs from the system message that the chat starts with')
    given = _parsed(rest.pop("tools", None) or None)
    tools = [_declared(tool) for tool in given] if isinstance(given, list) else given
    options = _parsed(rest.pop("chat_template_kwargs", None))
    chat = Chat(
        messages=messages, tools=without_nulls(tools), chat_template_kwargs=without_nulls(options)
    )
    # A null that nobody wrote shows that the chat has been through a table.
    is_of_table |= chat.tools != tools or None in record.values()
    is_of_table |= any(message.get("tool_calls", ()) is None for message in messages)
    functions = [tool.get("function") for tool in chat.tools or ()]
    schemas = {x.get("name"): x.get("parameters") for x in functions if isinstance(x, dict)}
    for message in chat.messages if is_of_table else ():
        for function in (call.function for call in message.tool_calls or ()):
            function.arguments = without_unset_arguments(
                function.arguments, schemas.get(function.name)
            )
    return chat, set(rest)


def _take_messages(rest: Fields) -> list[Any]:
    for key in ("messages", "conversations", "conversation"):
        if key in rest:
            return _turns(_parsed(rest.pop(key)), key)
    if rest.keys() >= {"instruction", "output"}:
        question = [rest.pop("instruction"), rest.pop("input", "")]
        pairs = [
            *rest.pop("history", ()),
            ("\n\n".join(filter(None, question)), rest.pop("output")),
        ]
        return [
            {"role": role, "content": text}
            for pair in pairs
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]
    if rest.keys() >= {"prompt", "completion"}:
        prompt, completion = (
            [{"role": role, "content": value}] if isinstance(value, str) else _turns(value, key)
            for key, role in (("prompt", "user"), ("completion", "assistant"))
            for value in [rest.pop(key)]
        )
        return [*({**turn, "weight": 0} for turn in prompt), *completion]
    raise ValueError(f"its keys are {sorted(rest)}, but those that are read are {LAYOUTS}")


def _turns(turns: Any, key: str) -> list[Any]:
    if not (isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns)):
        raise ValueError(f'"{key}" is not a list of objects')
    return [_from_sharegpt(turn) if turn.get("from") else turn for turn in turns]


def _from_sharegpt(turn: Fields) -> Fields:
    speaker, text = str(turn["from"]).strip().lower(), turn.get("value")
    message = {key: value for key, value in turn.items() if key not in ("from", "value")}
    message["role"] = SPEAKERS.get(speaker, speaker)
    if speaker != "function_call":
        return message | {"content": text}
    calls = _parsed(text)
    calls = calls if isinstance(calls, list) else [calls]
    return message | {"tool_calls": [{"function": call} for call in calls]}


def _declared(tool: Any) -> Any:
    is_bare = isinstance(tool, dict) and "name" in tool and "function" not in tool
    return {"type": "function", "function": tool} if is_bare else tool


def _is_system(message: Fields) -> bool:
    return str(message.get("role")).strip().lower() in ("system", "developer")


def _parsed(value: Any) -> Any:
    """Tables often hold what has no fixed shape as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"{value!r:.60} is not JSON: {error}") from None
