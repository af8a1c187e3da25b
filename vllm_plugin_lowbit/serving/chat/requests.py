"""What a chat request needs around vLLM's rendering of it, for its tools and its reasoning."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.exceptions import VLLMValidationError
from vllm.parser.abstract_parser import structured_outputs_to_format
from vllm.renderers.inputs.preprocess import extract_prompt_components
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.v1.structured_output.backend_xgrammar import validate_xgrammar_grammar

from vllm_plugin_lowbit.chat.dialect import Thinking
from vllm_plugin_lowbit.chat.history import with_past_calls
from vllm_plugin_lowbit.chat.styles import as_json
from vllm_plugin_lowbit.serving.chat.grammar import after_reasoning
from vllm_plugin_lowbit.serving.chat.readers import ReasoningReader, prompt_end
from vllm_plugin_lowbit.serving.ownership import if_ours, notes_on
from vllm_plugin_lowbit.serving.requests.schemas import (
    check_structured_outputs,
    refusal,
    with_references_inline,
)
from vllm_plugin_lowbit.serving.requests.truncation import with_turns_that_fit

FREE_CHOICES = (None, "none", "auto")


@if_ours
def render_with_tools(stock: Callable, self: OnlineRenderer, request: Any, **kwargs: Any) -> Any:
    _check_tools(self, request)
    # Several templates and parsers look for an argument's type only where the argument is named.
    for function in (getattr(tool, "function", tool) for tool in request.tools or ()):
        if isinstance(getattr(function, "parameters", None), dict):
            function.parameters = with_references_inline(function.parameters)
    return stock(self, request, **kwargs)


def _check_tools(renderer: OnlineRenderer, request: Any) -> None:
    """vLLM would pass them to a template that drops them."""
    obstacle = notes_on(renderer.model_config).obstacle_to_tools
    if not (obstacle and request.tools) or request.tool_choice == "none":
        return
    # With a parser that the user has named, a grammar or the request's own template may serve.
    is_helped = request.tool_choice not in FREE_CHOICES or getattr(request, "chat_template", None)
    if not (notes_on(renderer.model_config).has_named_tool_parser and is_helped):
        raise VLLMValidationError(f"The request has tools, but {obstacle}.", parameter="tools")


@if_ours
async def preprocess_chat(stock: Callable, self: OnlineRenderer, *args: Any, **kwargs: Any) -> Any:
    return await with_turns_that_fit(partial(_preprocess, stock), self, *args, **kwargs)


async def _preprocess(
    stock: Callable, self: OnlineRenderer, request: Any, messages: list, *args: Any, **kwargs: Any
) -> Any:
    dialect, parser = notes_on(self.model_config).dialect, kwargs.get("parser")
    if dialect and not getattr(request, "chat_template", None):
        messages = with_past_calls(messages, dialect)
    if parser and (wanted := request.extract_structured_outputs()):
        check_structured_outputs(wanted)  # The parser may hand it to a grammar library.
    conversation, inputs = await stock(self, request, messages, *args, **kwargs)
    reader = parser and parser.reasoning_parser_cls
    if reader and issubclass(reader, ReasoningReader):
        tokens = extract_prompt_components(self.model_config, inputs[0]).token_ids or []
        _let_reason(self, request, reader.thinking, prompt_end(self.renderer.tokenizer, tokens))
    return conversation, inputs


def _let_reason(renderer: OnlineRenderer, request: Any, thinking: Thinking, prompt: str) -> None:
    """Puts the reasoning in front of the request's grammar, which holds from the first token."""
    wanted, is_open = request.extract_structured_outputs(), thinking.is_open(prompt)
    if wanted is None or thinking.is_closed(prompt):
        return
    takes_tags = notes_on(renderer.model_config).takes_tags
    problem = _problem_for_xgrammar(wanted) if takes_tags else "The server uses another backend."
    if problem and is_open:
        raise refusal(f"Only xgrammar can apply it after this model's reasoning. {problem}")
    if problem or (answer := structured_outputs_to_format(wanted)) is None:
        return
    tag = as_json(after_reasoning(answer, thinking, is_open))
    request.structured_outputs = StructuredOutputsParams(structural_tag=tag)
    setattr(request, "text" if isinstance(request, ResponsesRequest) else "response_format", None)


def _problem_for_xgrammar(wanted: StructuredOutputsParams) -> str | None:
    try:
        validate_xgrammar_grammar(SamplingParams(structured_outputs=replace(wanted)))
    except (TypeError, ValueError, VLLMValidationError) as error:
        return str(error)
    return None
