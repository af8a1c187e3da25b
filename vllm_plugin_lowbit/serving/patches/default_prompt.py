"""Puts an embedding model's default prompt in front of each text, as sentence-transformers does.

vLLM reads the model's prompts only for a request that names one, and an IO processor plugin would
take over a route instead of adding to it. This can go when vLLM reads `default_prompt_name`.
"""

from collections.abc import Callable
from typing import Any

from vllm.entrypoints.pooling.base.io_processor import PoolingIOProcessor
from vllm.entrypoints.pooling.embed.io_processor import EmbedIOProcessor

from vllm_plugin_lowbit.serving.patching import patch
from vllm_plugin_lowbit.serving.requests.embedding_prompt import DEFAULT_PROMPT

NAMES_ITS_PROMPT = "lowbit_names_its_prompt"


@patch(PoolingIOProcessor, where=lambda self: vars(self.model_config).get(DEFAULT_PROMPT))
def render(stock: Callable, self: PoolingIOProcessor, item: dict[str, Any]) -> Any:
    given = item.get("prompts")
    is_text = isinstance(given, dict) and "prompt" in given and "prompt_token_ids" not in given
    if given and is_text and NAMES_ITS_PROMPT not in item:
        text = vars(self.model_config)[DEFAULT_PROMPT] + given["prompt"]
        item = item | {"prompts": given | {"prompt": text}}
    return stock(self, item)


@patch(EmbedIOProcessor)
def _get_request_factory_cohere_online(stock: Callable, self: EmbedIOProcessor, ctx: Any) -> Any:
    items = stock(self, ctx)
    return [item | {NAMES_ITS_PROMPT: True} for item in items] if ctx.request.input_type else items
