"""Tokenizes only as much of a text as can be kept of it.

vLLM hands the tokenizer the whole text, which takes seconds and gigabytes for a few megabytes, on
the one thread that every request needs.
"""

from collections.abc import Callable
from typing import Any

from vllm.entrypoints.pooling.scoring.io_processor import CrossEncoderIOProcessor
from vllm.renderers import BaseRenderer, TokenizeParams

from vllm_plugin_lowbit.long_text import ALWAYS_READ, enough_for
from vllm_plugin_lowbit.serving.ownership import if_ours
from vllm_plugin_lowbit.serving.requests.pooling_limits import render_within_limits


@if_ours
def _tokenize_text_prompt(
    stock: Callable, self: BaseRenderer, prompt: dict[str, Any], params: TokenizeParams
) -> Any:
    if params.return_token_offsets:  # They count from the start of the whole text.
        return stock(self, prompt, params)
    part = _kept_part(prompt["prompt"], self.get_tokenizer(), params)
    tokenized, is_cut = stock(self, prompt | {"prompt": part}, params)
    return tokenized | {"prompt": prompt["prompt"]}, is_cut


@if_ours
def render(stock: Callable, self: CrossEncoderIOProcessor, render_params: dict[str, Any]) -> Any:
    def render_kept_parts(whole: dict[str, Any]) -> Any:
        pair = dict(whole)
        for key, limit in (("data_1", "max_tokens_per_query"), ("data_2", "max_tokens_per_doc")):
            if isinstance(pair.get(key), str) and not pair[limit]:
                pair[key] = _kept_part(pair[key], self.tokenizer, pair["tok_params"])
        return stock(self, pair)

    return render_within_limits(render_kept_parts, self.model_config, render_params)


@if_ours
def _validate_text_length(stock: Callable, self: Any, num_chars: int, role: str) -> None:
    """vLLM would refuse a long query or document even if it may be truncated."""
    if role == "prompt" and num_chars > ALWAYS_READ:
        stock(self, num_chars, role)


def _truncate_text_to_tokens(stock: Callable, text: str, tokenizer: Any, max_tokens: int) -> Any:
    return stock(enough_for(max_tokens, text, tokenizer), tokenizer, max_tokens)


def _kept_part(text: str, tokenizer: Any, params: TokenizeParams) -> str:
    """A text that may not be truncated still has too many tokens afterwards, and is refused."""
    asked = params.truncate_prompt_tokens
    most = params.max_input_tokens if asked is None or asked < 0 else asked
    side = params.truncation_side or tokenizer.truncation_side
    return text if most is None else enough_for(most, text, tokenizer, from_end=side == "left")
