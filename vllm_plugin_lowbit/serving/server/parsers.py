"""Chooses vLLM's parsers of tool calls and of reasoning, by what a model's chat template writes.

The template decides rather than the architecture, since a model that was tuned from another may
call tools in a new way.
"""

import contextlib
from argparse import Namespace
from functools import cached_property
from typing import Any, NamedTuple

from vllm.config import ModelConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.parser import ParserManager
from vllm.renderers import hf
from vllm.renderers.chat_utils import load_chat_template
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.utils.mistral import is_mistral_tokenizer

from vllm_plugin_lowbit.serving.log_lines import NO_BUDGET
from vllm_plugin_lowbit.serving.models.dialects import CLOSE, DIALECTS, HARMONY, OPEN, Dialect
from vllm_plugin_lowbit.serving.ownership import notes_on

IGNORED = (
    "the model's chat template ignores tools, so the model would never see them. Use a model that "
    "was trained on tools, or give the server a template for them with --chat-template"
)
UNKNOWN = "lowbit does not know how this model writes a call. Give the server --tool-call-parser"
TURNED_OFF = "the server was started with --no-enable-auto-tool-choice"
PROBE = "lowbit_probe"
FUNCTION = {
    "name": PROBE,
    "description": "Does nothing.",
    "parameters": {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}},
}


class Choice(NamedTuple):
    tools: str | None
    reasoning: str | None
    shows_tools: bool
    template_defaults: dict[str, bool]  # They change no prompt, but tell the parser what it holds.


def set_parsers(flags: Namespace, arguments: EngineArgs, model: ModelConfig) -> None:
    chosen, notes = _choose_parsers(model, flags), notes_on(model)
    flags.tool_call_parser = flags.tool_call_parser or chosen.tools
    if flags.enable_auto_tool_choice is None:
        flags.enable_auto_tool_choice = bool(flags.tool_call_parser)
    structured = flags.structured_outputs_config
    if flags.reasoning_parser is None and not structured.reasoning_parser and chosen.reasoning:
        flags.reasoning_parser = arguments.reasoning_parser = chosen.reasoning
        notes.chose_reasoning = True
        NO_BUDGET.drop()
        given = flags.default_chat_template_kwargs or {}
        flags.default_chat_template_kwargs = chosen.template_defaults | given
    if not chosen.shows_tools:
        notes.obstacle_to_tools = IGNORED
    elif not flags.tool_call_parser:
        notes.obstacle_to_tools = UNKNOWN
    elif not flags.enable_auto_tool_choice:
        notes.obstacle_to_tools = TURNED_OFF


def _choose_parsers(model: ModelConfig, flags: Namespace) -> Choice:
    template = _Template(model, flags)
    dialect = template.dialect()
    reasoning, defaults = template.think_tags()
    if dialect and dialect.reasoning and dialect.reasoning_mark in template.text:
        reasoning, defaults = dialect.reasoning, {}
    shows_tools = template.shows_tools()
    tools = dialect.tools if dialect and shows_tools else None
    return Choice(
        tools if template.suits(tool_parser_name=tools) else None,
        reasoning if template.suits(reasoning_parser_name=reasoning) else None,
        shows_tools,
        defaults,
    )


class _Template:
    def __init__(self, model: ModelConfig, flags: Namespace) -> None:
        self._model = model
        self._tokenizer: Any = cached_tokenizer_from_config(model)
        self._given = load_chat_template(flags.chat_template)
        self._defaults = flags.default_chat_template_kwargs or {}
        self._is_harmony = model.hf_config.model_type == "gpt_oss"
        self._is_mistral = is_mistral_tokenizer(self._tokenizer)

    @cached_property
    def text(self) -> str:
        if self._is_mistral:  # Its own code takes the place of a template.
            return "[TOOL_CALLS][THINK]"
        with contextlib.suppress(Exception):
            tools, model = [{"type": "function", "function": FUNCTION}], self._model
            found = hf.resolve_chat_template(
                self._tokenizer, self._given, tools, model_config=model
            )
            return found or ""
        return ""

    def dialect(self) -> Dialect | None:
        if self._is_harmony:
            return HARMONY
        for dialect in DIALECTS:
            if all(mark in self.text for mark in dialect.marks):
                return dialect
        return None

    def shows_tools(self) -> bool:
        if self._is_harmony or self._is_mistral or self._model.tokenizer_mode not in ("auto", "hf"):
            return True
        if "tools" not in self.text:
            return False
        prompt = self._prompt(tools=[{"type": "function", "function": FUNCTION}])
        return prompt is None or PROBE in prompt  # One that fails will say why to each request.

    def think_tags(self) -> tuple[str | None, dict[str, bool]]:
        """vLLM's parsers take an answer for reasoning until it is closed, so they must be sure."""
        if OPEN not in self.text or (usual := self._prompt()) is None:
            return None, {}
        if not usual.rstrip().endswith(OPEN):
            on, off = (self._prompt(enable_thinking=on, thinking=on) or "" for on in (True, False))
            if not (on.rstrip().endswith(OPEN) or (off.rstrip().endswith(CLOSE) and on != off)):
                return None, {}
            if usual != on and "<tool_call>" in self.text:
                return "qwen3", {"enable_thinking": False}
            if usual != on:
                return "deepseek_v3", {}
        return "qwen3", {}

    def suits(self, **parser: str | None) -> bool:
        """A parser may need tokens that the vocabulary lacks."""
        settings: dict[str, Any] = {"is_harmony": self._is_harmony, **parser}
        try:
            ParserManager.get_parser(enable_auto_tools=True, tokenizer=self._tokenizer, **settings)
        except TypeError:
            return False
        return True

    def _prompt(self, **given: Any) -> str | None:
        chat: Any = [{"role": "user", "content": "Hello"}]
        settings = self._defaults | given | {"add_generation_prompt": True, "tokenize": False}
        with contextlib.suppress(Exception):  # A template may raise anything.
            return str(
                hf.safe_apply_chat_template(
                    self._model, self._tokenizer, chat, chat_template=self._given, **settings
                )
            )
        return None
