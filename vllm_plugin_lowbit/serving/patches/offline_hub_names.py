"""Lets `owner/repo:TAG` reach lowbit under `HF_HUB_OFFLINE`.

Offline, `EngineArgs` looks its model up in the hub's cache as soon as it is made, before any hook,
and fails on the colon. Every other name is left to vLLM. The patch can go when vLLM makes that
look-up while it creates the engine's config.
"""

import functools
from typing import Any

from vllm.engine import arg_utils

from vllm_plugin_lowbit.checkpoint.opening import HUB_NAME


def keep_tagged_names_offline() -> None:
    look_up = arg_utils.get_model_path

    @functools.wraps(look_up)
    def get_model_path(model: Any, *args: Any, **kwargs: Any) -> Any:
        return model if HUB_NAME.fullmatch(str(model)) else look_up(model, *args, **kwargs)

    arg_utils.get_model_path = get_model_path
