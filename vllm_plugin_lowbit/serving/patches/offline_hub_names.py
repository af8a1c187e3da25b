"""Lets `owner/repo:TAG` reach lowbit under `HF_HUB_OFFLINE`.

Offline, `EngineArgs` looks its model up in the hub's cache as soon as it is made, before any hook,
and fails on the colon. Every other name is left to vLLM. The patch can go when vLLM makes that
look-up while it creates the engine's config.
"""

from collections.abc import Callable
from typing import Any

from vllm.engine import arg_utils

from vllm_plugin_lowbit.checkpoint.opening import HUB_NAME
from vllm_plugin_lowbit.serving.patching import patch


@patch(arg_utils)
def get_model_path(stock: Callable, model: str, *args: Any, **kwargs: Any) -> Any:
    return model if HUB_NAME.fullmatch(str(model)) else stock(model, *args, **kwargs)
