"""Adds our middleware to the server, and lets it see how each generation goes.

An endpoint plugin could, but it loads only if VLLM_PLUGINS names it, and a guard must always be
there. This can go when vLLM guards every route, and checks a request before it starts the stream.
"""

from argparse import Namespace
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI
from vllm.config import ModelConfig
from vllm.entrypoints.launchers import app as building
from vllm.v1.engine.async_llm import AsyncLLM

from vllm_plugin_lowbit.options import Options
from vllm_plugin_lowbit.serving.ownership import is_ours, our_options, runs_ours
from vllm_plugin_lowbit.serving.patching import patch
from vllm_plugin_lowbit.serving.server.access import keys_of
from vllm_plugin_lowbit.serving.server.api_key import KeyGuard
from vllm_plugin_lowbit.serving.server.body_limit import BodyLimit
from vllm_plugin_lowbit.serving.server.llama_requests import LlamaRequests
from vllm_plugin_lowbit.serving.server.stream_status import StreamStatus, observed


@patch(building)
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
        options = Options().updated(our_options(args.additional_config))
        app.add_middleware(BodyLimit, megabytes=options.request_mb)
        if keys := keys_of(args):
            app.add_middleware(KeyGuard, tokens=keys)


@patch(AsyncLLM, where=runs_ours)
def generate(stock: Callable, *args: Any, **kwargs: Any) -> Any:
    return observed(stock(*args, **kwargs))
