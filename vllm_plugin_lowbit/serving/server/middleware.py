"""Adds our middleware to the server, and lets it see how each generation goes.

An endpoint plugin loads only if VLLM_PLUGINS names it, but a guard must always be there. And what
`--middleware` adds lies outside CORS, so a browser could not read its refusals.
"""

from argparse import Namespace
from collections.abc import AsyncGenerator, Callable
from typing import Any

from fastapi import FastAPI
from vllm.config import ModelConfig
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.async_llm import AsyncLLM

from vllm_plugin_lowbit.serving.ownership import if_ours, is_ours, notes_on, options_in
from vllm_plugin_lowbit.serving.requests.transport import check_value
from vllm_plugin_lowbit.serving.server.access import add_guards
from vllm_plugin_lowbit.serving.server.llama_requests import LlamaRequests
from vllm_plugin_lowbit.serving.server.stream_status import StreamStatus, observed

PARSER_SETTINGS = "reasoning_parser_kwargs"  # vLLM adds them to a request after its other checks.


def register_api_routers(
    stock: Callable,
    args: Namespace,
    app: FastAPI,
    supported_tasks: object,
    model_config: ModelConfig | None = None,
) -> None:
    stock(args, app, supported_tasks, model_config)
    if model_config and is_ours(model_config):
        app.add_middleware(LlamaRequests, context=model_config.max_model_len)
        app.add_middleware(StreamStatus)
        add_guards(app, args, options_in(args.additional_config).request_mb)


@if_ours
def generate(stock: Callable, self: AsyncLLM, prompt: Any, *args: Any, **kwargs: Any) -> Any:
    check_value(kwargs.get(PARSER_SETTINGS), EngineCoreRequest, PARSER_SETTINGS)
    if notes_on(self.model_config).chose_reasoning and not isinstance(prompt, AsyncGenerator):
        # Or a grammar would wait for the end of a plain completion's reasoning, which has none.
        # The routes for chats always say. A user who names the parser gets vLLM's way.
        kwargs.setdefault("reasoning_ended", True)
    return observed(stock(self, prompt, *args, **kwargs))
