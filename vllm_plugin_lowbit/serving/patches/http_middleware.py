"""Adds our middleware to the server, and lets it see how each generation goes.

An endpoint plugin could, but it loads only if VLLM_PLUGINS names it, and a guard must always be
there. This can go when vLLM guards every route, and checks a request before it starts the stream.
"""

import functools
from argparse import Namespace
from typing import Any

from fastapi import FastAPI
from vllm import envs
from vllm.config import ModelConfig
from vllm.entrypoints.launchers import app as building
from vllm.v1.engine.async_llm import AsyncLLM

from vllm_plugin_lowbit.serving.http.api_key import KeyGuard
from vllm_plugin_lowbit.serving.http.stream_status import StreamStatus, observed
from vllm_plugin_lowbit.serving.ownership import is_ours


@functools.cache
def add_middleware() -> None:
    register, start = building.register_api_routers, AsyncLLM.generate

    @functools.wraps(register)
    def register_api_routers(
        args: Namespace, app: FastAPI, supported_tasks: Any, model_config: ModelConfig | None = None
    ) -> None:
        register(args, app, supported_tasks, model_config)
        if is_ours(model_config):
            app.add_middleware(StreamStatus)
            if keys := [key for key in args.api_key or [envs.VLLM_API_KEY] if key]:
                app.add_middleware(KeyGuard, tokens=keys)

    @functools.wraps(start)
    def generate(self: AsyncLLM, *args: Any, **kwargs: Any) -> Any:
        outputs = start(self, *args, **kwargs)
        return observed(outputs) if is_ours(self.model_config) else outputs

    building.register_api_routers = register_api_routers
    AsyncLLM.generate = generate  # type: ignore[method-assign]
