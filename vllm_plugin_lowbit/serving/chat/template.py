"""Renders a made-up chat through a model's template, to learn what the model writes."""

import contextlib
import copy
from functools import cached_property
from typing import Any

from vllm.config import ModelConfig
from vllm.renderers import hf
from vllm.renderers.chat_utils import parse_chat_messages
from vllm.tokenizers import cached_tokenizer_from_config

from vllm_plugin_lowbit.serving.chat import text_fields
from vllm_plugin_lowbit.serving.chat.call_form import CALLS, IDS, Call
from vllm_plugin_lowbit.serving.chat.styles import SCHEMAS
from vllm_plugin_lowbit.serving.ownership import notes_on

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


class Template:
    def __init__(
        self, model: ModelConfig, given: str | None, content_format: Any, defaults: dict[str, Any]
    ) -> None:
        self.model, self.defaults = model, defaults
        self.tokenizer: Any = cached_tokenizer_from_config(model)
        self.failure = ""  # Why it last refused a chat.
        self._given, self._content_format = given, content_format
        self._has_own_code = model.tokenizer_mode not in ("auto", "hf", "slow")
        self.tools: list[Message] | None = TOOLS
        if self.render([ASK]) is None:
            self.tools = None
        self._choose_text_fields()

    def _choose_text_fields(self) -> None:
        """A template that is given the wrong type fails, or prints it as Python would."""
        notes, as_python = notes_on(self.model), (repr(REMARK), repr(CALLS[0].arguments))
        for fields in text_fields.CHOICES:
            notes.text_fields = fields
            texts = [self.render([ASK, assistant(text, IDS[:1])]) for text in ("", REMARK)]
            if all(text and not any(part in text for part in as_python) for text in texts):
                return
        notes.text_fields = ()

    @cached_property
    def source(self) -> str:
        with contextlib.suppress(Exception):
            found = hf.resolve_chat_template(
                self.tokenizer, self._given, TOOLS, model_config=self.model
            )
            return found or ""
        return ""

    def render(self, chat: list[Message], **settings: Any) -> str | None:
        """As the server would. A chat that ends with the assistant's turn asks for no other."""
        goes_on = chat[-1]["role"] != "assistant"
        settings = self.defaults | settings | {"add_generation_prompt": goes_on, "tokenize": False}
        settings["tools"] = self.tools
        try:
            return str(self._render(copy.deepcopy(chat), settings))
        except Exception as error:  # A template may raise anything.
            self.failure = str(error)
            return None

    def _render(self, chat: Any, settings: dict[str, Any]) -> Any:
        if self._has_own_code:
            conversation, *_ = parse_chat_messages(chat, self.model, content_format="string")
            return self.tokenizer.apply_chat_template(conversation, **settings)
        content_format = hf.resolve_chat_template_content_format(
            self._given,
            settings.get("tools"),
            self._content_format,
            self.tokenizer,
            model_config=self.model,
        )
        conversation, *_ = parse_chat_messages(chat, self.model, content_format=content_format)
        return hf.safe_apply_chat_template(
            self.model, self.tokenizer, conversation, chat_template=self._given, **settings
        )

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def is_token(self, text: str) -> bool:
        return text in self.tokenizer.get_vocab()

    @cached_property
    def end_tokens(self) -> list[int]:
        ends = self.model.try_get_generation_config().get("eos_token_id")
        ids = [self.tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])]
        return [id for id in ids if id is not None]

    def until_end(self, text: str) -> str:
        """The part of a turn that the model writes before a token stops it."""
        for end in filter(None, (self.tokenizer.decode([id]) for id in self.end_tokens)):
            text = text.partition(end)[0]
        return text
