"""How each family writes a tool call, and the grammars of a forced call that vLLM lacks."""

from typing import Any, NamedTuple

from vllm.tool_parsers import ToolParser
from vllm.tool_parsers.gemma4_engine_tool_parser import Gemma4EngineToolParser
from vllm.tool_parsers.mistral_tool_parser import MistralToolParser
from vllm.tool_parsers.structural_tag_registry import register_vllm_structural_tag
from vllm.utils.mistral import is_mistral_tokenizer
from xgrammar import StructuralTag
from xgrammar.builtin_structural_tag import get_gemma_4_structural_tag
from xgrammar.structural_tag import JSONSchemaFormat, TagFormat, TagsWithSeparatorFormat

GEMMA_4, MISTRAL = "lowbit_gemma_4", "lowbit_mistral"
OPEN, CLOSE = "<think>", "</think>"


class Dialect(NamedTuple):
    marks: tuple[str, ...]  # A template that speaks it has all of these.
    tools: str
    reasoning: str | None = None
    reasoning_mark: str = ""


# The first that fits counts.
DIALECTS = (
    Dialect(("<|tool_call>",), "gemma4", "gemma4", "<|channel>"),
    Dialect(("<|tool_calls_section_begin|>",), "kimi_k2", "kimi_k2", OPEN),
    Dialect(("tool▁calls▁begin",), "deepseek_v31"),
    Dialect(("[TOOL_CALLS]",), "mistral", "mistral", "[THINK]"),
    Dialect(("<tool_call>", "<function="), "qwen3_coder"),
    Dialect(("<tool_call>", "<arg_key>"), "glm47"),
    Dialect(("<tool_call>", "arguments"), "hermes"),
    Dialect(("ipython", '"parameters"'), "llama3_json"),
)
HARMONY = Dialect((), "openai", "openai_gptoss")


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
