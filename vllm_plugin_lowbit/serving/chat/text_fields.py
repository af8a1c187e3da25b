"""Gives a chat template the types that it takes.

vLLM gives a call's arguments as an object, and guesses from a template's source whether to give
content as a list of parts.
"""

from collections.abc import Callable
from typing import Any

from vllm.config import ModelConfig

from vllm_plugin_lowbit.chat.text_fields import with_text_fields
from vllm_plugin_lowbit.serving.ownership import notes_on
from vllm_plugin_lowbit.serving.requests.template_deadline import render_in_time


def safe_apply_chat_template(
    stock: Callable, model_config: ModelConfig, tokenizer: Any, conversation: list, **kwargs: Any
) -> Any:
    if fields := notes_on(model_config).text_fields:
        conversation = [with_text_fields(turn, fields) for turn in conversation]
    return render_in_time(stock, model_config, tokenizer, conversation, **kwargs)
