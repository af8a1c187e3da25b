"""Refuses tools that the model could not use, and makes a forced call fit its tool's schema.

vLLM passes tools to a template that drops them, and holds a call to its schema only if every call
is, or the tool asks for it.
"""

from collections.abc import Callable
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.parser.abstract_parser import DelegatingParser
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.tool_parsers.tool_strict_level import ToolStrictLevel

from vllm_plugin_lowbit.serving.models.dialects import grammar_of
from vllm_plugin_lowbit.serving.ownership import if_ours, notes_on

FREE_CHOICES = (None, "none", "auto")


@if_ours
def render_with_tools(stock: Callable, self: OnlineRenderer, request: Any, **kwargs: Any) -> Any:
    _check_tools(self, request)
    return stock(self, request, **kwargs)


def _apply_structural_tag(stock: Callable, self: DelegatingParser, request: Any) -> Any:
    parser: Any = self.tool_parser  # Both serve only this request.
    is_forced = request.tool_choice not in FREE_CHOICES
    if parser is not None and is_forced and self.tool_strict_level is None:
        self.tool_strict_level = ToolStrictLevel.PARAMETER
        parser.structural_tag_model = parser.structural_tag_model or grammar_of(parser)
    return stock(self, request)


def _check_tools(renderer: OnlineRenderer, request: Any) -> None:
    obstacle = notes_on(renderer.model_config).obstacle_to_tools
    if not (obstacle and request.tools) or request.tool_choice == "none":
        return
    # With a parser that the user has named, a grammar or the request's own template may serve.
    has_parser = renderer.parser is not None and renderer.parser.tool_parser_cls is not None
    is_helped = request.tool_choice not in FREE_CHOICES or getattr(request, "chat_template", None)
    if not (has_parser and is_helped):
        raise VLLMValidationError(f"The request has tools, but {obstacle}.", parameter="tools")
