"""Renders a made-up chat through a model's template, to learn what the model writes."""

import copy
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

from vllm_plugin_lowbit.chat.call_form import CALLS, IDS, Call
from vllm_plugin_lowbit.chat.styles import SCHEMAS
from vllm_plugin_lowbit.chat.text_fields import CHOICES

Message = dict[str, Any]

QUESTION, REMARK, RESULT = "Is it cold in Oslo?", "Let me look.", "Snow has fallen."
THOUGHT, ANSWER = "They ask about the north.", 'It is cold: {"feels": [1]} < 5.'
ASK: Message = {"role": "user", "content": QUESTION}
# Templates spell the switch for reasoning in two ways.
SETTINGS: tuple[dict[str, bool], ...] = (
    {},
    *({switch: on} for switch in ("enable_thinking", "thinking") for on in (True, False)),
)


def _tool(call: Call) -> Message:
    arguments = call.arguments.items()
    fields = {key: SCHEMAS[type(value)] | {"description": key} for key, value in arguments}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    function = {"name": call.name, "description": "Looks outside.", "parameters": schema}
    return {"type": "function", "function": function}


TOOLS = [_tool(call) for call in CALLS]


def assistant(text: str = "", ids: tuple[str, ...] = (), thought: str | None = None) -> Message:
    """It makes as many of the made-up calls as there are ids."""
    calls = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": values}}
        for id, (name, values) in zip(ids, CALLS, strict=False)
    ]
    message = {"role": "assistant", "content": text or None, "reasoning": thought}
    return message | {"tool_calls": calls} if calls else message


def round_of_calls(ids: tuple[str, ...]) -> list[Message]:
    results = [{"role": "tool", "tool_call_id": id, "content": RESULT} for id in ids]
    return [ASK, assistant(ids=ids), *results]


class Template(ABC):
    text_fields: tuple[str, ...]  # Those of the assistant's turns that it takes only as text.

    def __init__(self, tokenizer: Any, ends: int | list[int] | None, defaults: Message) -> None:
        """`ends` is what the model's generation config has as its `eos_token_id`."""
        self.tokenizer, self.defaults = tokenizer, defaults
        ids = [tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])]
        self.end_tokens: list[int] = [id for id in ids if id is not None]
        self.failure = ""  # Why it last refused a chat.
        self.text_fields = ()
        self.tools: list[Message] | None = TOOLS
        if self.render([ASK]) is None:
            self.tools = None
        self._choose_text_fields()

    @property
    @abstractmethod
    def source(self) -> str: ...

    @abstractmethod
    def apply(self, chat: Any, settings: dict[str, Any]) -> Any:
        """It may change the chat, and raise anything."""

    def _choose_text_fields(self) -> None:
        """A template that is given the wrong type fails, or prints it as Python would."""
        as_python = repr(REMARK), repr(CALLS[0].arguments)
        for fields in CHOICES:
            self.text_fields = fields
            texts = [self.render([ASK, assistant(text, IDS[:1])]) for text in ("", REMARK)]
            if all(text and not any(part in text for part in as_python) for text in texts):
                return
        self.text_fields = ()

    def render(self, chat: list[Message], **settings: Any) -> str | None:
        """As the server would. A chat that ends with the assistant's turn asks for no other."""
        goes_on = chat[-1]["role"] != "assistant"
        settings = self.defaults | settings | {"add_generation_prompt": goes_on, "tokenize": False}
        settings["tools"] = self.tools
        try:
            return str(self.apply(copy.deepcopy(chat), settings))
        except Exception as error:  # A template may raise anything.
            self.failure = str(error)
            return None

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def is_token(self, text: str) -> bool:
        return text in self.tokenizer.get_vocab()

    @cached_property
    def end_texts(self) -> list[str]:
        return list(filter(None, (self.tokenizer.decode([id]) for id in self.end_tokens)))

    def until_end(self, text: str) -> str:
        """The part of a turn that the model writes before a token stops it."""
        for end in self.end_texts:
            text = text.partition(end)[0]
        return text
