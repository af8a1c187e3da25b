"""Lets lowbit see an engine's arguments before vLLM makes its config, and that config afterwards.

No hook sees either on every platform. This can go when a quantization method gets both.
"""

from collections.abc import Callable
from typing import Any

from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.usage.usage_lib import UsageContext

from vllm_plugin_lowbit.serving.loading.stored_files import opening_once
from vllm_plugin_lowbit.serving.patching import patch


def around_engine_config(
    before: Callable[[EngineArgs, bool], None], after: Callable[[EngineArgs, VllmConfig], None]
) -> None:
    """`before` is also told whether this is `vllm serve`."""

    @patch(EngineArgs)
    @opening_once()
    def create_engine_config(stock: Callable, self: EngineArgs, *args: Any, **kwargs: Any) -> Any:
        before(self, UsageContext.OPENAI_API_SERVER in (*args, *kwargs.values()))
        config = stock(self, *args, **kwargs)
        after(self, config)
        return config

    create_engine_config.install()
