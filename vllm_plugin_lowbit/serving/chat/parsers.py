"""Chooses a server's parsers of tool calls and of reasoning: those that pass the trial.

The template decides rather than the architecture, since a model that was tuned from another may
call tools in a new way.
"""

import contextlib
import itertools
import logging
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from vllm.config import ModelConfig, ReasoningConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.parser import ParserManager
from vllm.reasoning import ReasoningParserManager
from vllm.renderers.chat_utils import load_chat_template
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.tool_parsers import ToolParserManager
from vllm.utils.mistral import is_mistral_tokenizer

from vllm_plugin_lowbit.chat.call_form import CALLS
from vllm_plugin_lowbit.chat.dialect import Dialect, learn_dialect
from vllm_plugin_lowbit.chat.template import ASK, Template
from vllm_plugin_lowbit.serving.chat.binding import OURS, register_reasoning, register_tools
from vllm_plugin_lowbit.serving.chat.template import ServedTemplate
from vllm_plugin_lowbit.serving.chat.trial import Trial
from vllm_plugin_lowbit.serving.log_lines import NO_BUDGET
from vllm_plugin_lowbit.serving.ownership import notes_on

OTHER_TEMPLATE = "give the server a template for them with --chat-template"
IGNORED = (
    "the model's chat template ignores tools, so the model would never see them. Use a model that "
    f"was trained on tools, or {OTHER_TEMPLATE}"
)
NO_RESULTS = f"the model's chat template does not show their results. Please {OTHER_TEMPLATE}"
UNKNOWN = "lowbit does not know how this model writes a call. Give the server --tool-call-parser"
TURNED_OFF = "the server was started with --no-enable-auto-tool-choice"
# Several parsers often pass. These are tried first, as the most used and so the best tested.
FIRST = ("hermes", "qwen3_coder", "qwen3", "glm47", "llama3_json", "mistral", "gemma4", "kimi_k2")


class Parsers(NamedTuple):
    tools: str | None
    reasoning: str | None


def set_parsers(flags: Namespace, arguments: EngineArgs, model: ModelConfig) -> None:
    notes = notes_on(model)
    if "lowbit_notes" in flags:  # Further API servers get the flags from the first.
        vars(notes).update(vars(flags.lowbit_notes))
    else:
        with _no_log():
            _complete_flags(flags, model)
        flags.lowbit_notes = notes
    if flags.tool_call_parser:
        register_tools(flags.tool_call_parser, notes.dialect or Dialect(), notes.takes_tags)
    if notes.chose_reasoning:
        NO_BUDGET.drop()
    thinking = notes.dialect and notes.dialect.thinking
    if flags.reasoning_parser == OURS and thinking:
        register_reasoning(thinking)
        # Only the server gets this parser. The engine needs the markers for a budget of reasoning.
        structured = flags.structured_outputs_config
        flags.structured_outputs_config = replace(structured, reasoning_parser=OURS)
        arguments.reasoning_config = arguments.reasoning_config or ReasoningConfig(
            reasoning_start_str=thinking.opening, reasoning_end_str=thinking.closing
        )
    elif notes.chose_reasoning:
        arguments.reasoning_parser = flags.reasoning_parser


@contextlib.contextmanager
def _no_log() -> Iterator[None]:
    """Parsers complain of text that is not theirs, and vLLM of a chat that a template refuses."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(before)


def _complete_flags(flags: Namespace, model: ModelConfig) -> None:
    """A parser that the user has named stays."""
    notes, structured = notes_on(model), flags.structured_outputs_config
    notes.has_named_tool_parser = bool(flags.tool_call_parser)
    notes.takes_tags = structured.backend in ("auto", "xgrammar")
    is_free = flags.reasoning_parser is None and not structured.reasoning_parser
    tools, reasoning = _without_template(model) or _by_trial(flags, model)
    flags.tool_call_parser = flags.tool_call_parser or tools
    if is_free and reasoning:
        flags.reasoning_parser, notes.chose_reasoning = reasoning, True
    if flags.enable_auto_tool_choice is None:
        flags.enable_auto_tool_choice = bool(flags.tool_call_parser)
    if not (flags.enable_auto_tool_choice or notes.obstacle_to_tools):
        notes.obstacle_to_tools = TURNED_OFF


def _without_template(model: ModelConfig) -> Parsers | None:
    """For the models whose chats vLLM writes with their makers' libraries."""
    if model.hf_config.model_type == "gpt_oss":
        return Parsers("openai", "openai_gptoss")
    if not is_mistral_tokenizer(tokenizer := cached_tokenizer_from_config(model)):
        return None
    try:
        ParserManager.get_parser(reasoning_parser_name="mistral", tokenizer=tokenizer)
    except TypeError:  # The vocabulary has no markers for reasoning.
        return Parsers("mistral", None)
    return Parsers("mistral", "mistral")


def _by_trial(flags: Namespace, model: ModelConfig) -> Parsers:
    template = ServedTemplate(
        model,
        load_chat_template(flags.chat_template),
        flags.chat_template_content_format,
        flags.default_chat_template_kwargs or {},
    )
    notes, named = notes_on(model), flags.tool_call_parser
    notes.dialect = dialect = learn_dialect(template)
    trial = Trial(template, dialect)
    obstacle = _obstacle(template, trial, dialect)
    readers = _reasoning_parsers(trial, dialect)
    names = [named] if named else [*_in_order(ToolParserManager), OURS]
    for reasoning, tools in itertools.product(readers, [] if obstacle else names):
        with contextlib.suppress(Exception):  # Its module may need another package.
            register_tools(tools, dialect)
            if trial.reads_calls(tools, reasoning):
                return Parsers(tools, reasoning)
    if named and obstacle != IGNORED:  # The user may know better, and gets vLLM's grammar for it.
        notes.dialect = replace(dialect, calls=None, drops_calls=False)
    else:
        notes.obstacle_to_tools = obstacle or UNKNOWN
    return Parsers(OURS if dialect.before_answer or dialect.after_answer else None, readers[0])


def _obstacle(template: Template, trial: Trial, dialect: Dialect) -> str | None:
    if template.tools is None:
        return (
            f"the model's chat template fails on them ({template.failure}). Please {OTHER_TEMPLATE}"
        )
    if CALLS[0].name not in (template.render([ASK]) or ""):
        return IGNORED
    if not dialect.samples:
        return UNKNOWN
    return None if trial.shows_results() else NO_RESULTS


def _reasoning_parsers(trial: Trial, dialect: Dialect) -> list[str | None]:
    """The first of vLLM's that passes, and ours."""
    if dialect.thinking is None:
        return [None]
    register_reasoning(dialect.thinking)
    register_tools(OURS, dialect)
    # With vLLM's, a grammar either waits for the reasoning or forbids it, whatever the model does.
    names = [] if trial.may_skip_reasoning() else _in_order(ReasoningParserManager)
    stock = next((name for name in names if trial.reads_answers(OURS, name)), None)
    passed: list[str | None] = [stock] if stock else []
    if trial.reads_answers(OURS, OURS):
        passed.append(OURS)
    return passed or [None]


def _in_order(manager: type[ToolParserManager] | type[ReasoningParserManager]) -> list[str]:
    names = set(manager.list_registered()) - {OURS}
    return [name for name in FIRST if name in names] + sorted(names.difference(FIRST))
