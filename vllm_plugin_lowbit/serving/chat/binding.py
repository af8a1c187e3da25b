"""Registers a model's parsers with vLLM, each bound to the model's dialect."""

import functools
from typing import Any

from vllm import envs
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager
from vllm.tool_parsers.structural_tag_registry import register_vllm_structural_tag
from vllm.tool_parsers.tool_strict_level import ToolStrictLevel
from xgrammar import StructuralTag

from vllm_plugin_lowbit.chat.dialect import Dialect, Thinking
from vllm_plugin_lowbit.chat.styles import PYTHON
from vllm_plugin_lowbit.serving.chat.gemma_values import keep_types
from vllm_plugin_lowbit.serving.chat.grammar import ANY_OBJECT, calls_format, compilable
from vllm_plugin_lowbit.serving.chat.readers import (
    CallReader,
    ReasoningReader,
    keep_control_tokens,
)

OURS = "lowbit"
SEVERAL_CALLS, ONE_CALL = "lowbit_calls", "lowbit_call"
NO_FIELDS = {"type": "object", "properties": {}}


def register_reasoning(thinking: Thinking) -> None:
    reader = type(OURS, (ReasoningReader,), {"thinking": thinking})
    ReasoningParserManager.register_module(OURS, module=reader)


def register_tools(name: str, dialect: Dialect, binds_free_calls: bool = True) -> None:
    """The parser keeps its name, by which vLLM pairs some with a parser of reasoning."""
    base: Any = CallReader if name == OURS else ToolParserManager.get_tool_parser(name)
    base = vars(base).get("unbound", base)
    has_grammar = dialect.calls is not None and envs.VLLM_ENFORCE_STRICT_TOOL_CALLING

    class Bound(base):
        unbound = base
        structural_tag_model = SEVERAL_CALLS if has_grammar else base.structural_tag_model
        if binds_free_calls:
            default_tool_strict_level = ToolStrictLevel.PARAMETER

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            if name == "gemma4":
                keep_types(self)

        def adjust_request(self, request: Any) -> Any:
            if dialect.samples and request.tools and request.tool_choice != "none":
                keep_control_tokens(request)
            return super().adjust_request(request)

        def get_structural_tag(self, request: Any, **options: Any) -> StructuralTag | None:
            if has_grammar and request.parallel_tool_calls is False:
                self.structural_tag_model = ONE_CALL
            tag = super().get_structural_tag(request, **options)
            return tag and StructuralTag.model_validate(compilable(tag.model_dump()))

    Bound.dialect = dialect
    for key in (SEVERAL_CALLS, ONE_CALL):
        register_vllm_structural_tag(key)(functools.partial(_grammar, dialect, key == ONE_CALL))
    ToolParserManager.register_module(name, module=Bound)


def _grammar(
    dialect: Dialect, is_single: bool, tools: list, builtin_tools: list, choice: str, *_: Any
) -> StructuralTag:
    schemas, has_only_listed_fields = {}, dialect.calls and dialect.calls.style == PYTHON
    for function in (tool.function for tool in tools):
        schema = {"type": "object"} | (function.parameters or NO_FIELDS)
        # A forced call fits its schema even on a server that leaves the others free.
        is_bound = function.strict or choice != "auto" or has_only_listed_fields
        schemas[function.name] = schema if is_bound else ANY_OBJECT
    calls = calls_format(dialect, schemas, choice != "auto", is_single or choice == "forced")
    return StructuralTag(format=calls)
