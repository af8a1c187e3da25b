"""The grammars of a forced tool call, for the parsers that vLLM has none for."""

from typing import Any

from vllm.tool_parsers import ToolParser
from vllm.tool_parsers.gemma4_engine_tool_parser import Gemma4EngineToolParser
from vllm.tool_parsers.mistral_tool_parser import MistralToolParser
from vllm.tool_parsers.structural_tag_registry import register_vllm_structural_tag
from vllm.utils.mistral import is_mistral_tokenizer
from xgrammar import StructuralTag
from xgrammar.builtin_structural_tag import get_gemma_4_structural_tag
from xgrammar.structural_tag import JSONSchemaFormat, TagFormat, TagsWithSeparatorFormat

GEMMA_4, MISTRAL = "lowbit_gemma_4", "lowbit_mistral"


def grammar_of(parser: ToolParser) -> str | None:
    if isinstance(parser, Gemma4EngineToolParser):
        return GEMMA_4
    # Mistral's own tokenizer brings a grammar, and vLLM has one for the calls of its older models.
    if isinstance(parser, MistralToolParser) and not is_mistral_tokenizer(parser.model_tokenizer):
        return MISTRAL if "[ARGS]" in parser.model_tokenizer.get_vocab() else None
    return None


@register_vllm_structural_tag(GEMMA_4)
def _gemma_4(tools: list, builtin_tools: list, tool_choice: Any, *_: Any) -> StructuralTag:
    return get_gemma_4_structural_tag(tools, builtin_tools, tool_choice, reasoning="disabled")


@register_vllm_structural_tag(MISTRAL)
def _mistral(tools: list, builtin_tools: list, tool_choice: Any, *_: Any) -> StructuralTag:
    calls = [
        TagFormat(
            begin=f"[TOOL_CALLS]{tool.function.name}[ARGS]",
            content=JSONSchemaFormat(json_schema=tool.function.parameters or {"type": "object"}),
            end="",
        )
        for tool in tools
    ]
    return StructuralTag(
        format=TagsWithSeparatorFormat(
            tags=calls,
            separator="",
            at_least_one=tool_choice != "auto",
            stop_after_first=tool_choice == "forced",
        )
    )
