"""Installs the guards of a front end, once it has made the config of an engine that lowbit runs.

A plugin's entry point also runs in the engine and in each worker, where importing the server would
slow the start, and it cannot tell whose model this is. This can go with the patches that it lists.
"""

import functools
from typing import Any

from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs, EngineArgs

from vllm_plugin_lowbit.serving.ownership import is_ours


def guard_lowbit_engines() -> None:
    create = EngineArgs.create_engine_config

    @functools.wraps(create)
    def create_engine_config(self: EngineArgs, *args: Any, **kwargs: Any) -> VllmConfig:
        config = create(self, *args, **kwargs)
        if is_ours(config.model_config):
            _guard_engine()
            if isinstance(self, AsyncEngineArgs):
                _guard_server(config)
        return config

    EngineArgs.create_engine_config = create_engine_config  # type: ignore[method-assign]


def _guard_engine() -> None:
    from vllm_plugin_lowbit.serving.patches import (
        child_processes,
        grammar_dead_end,
        request_check,
        template_deadline,
        temporary_files,
    )

    request_check.check_requests()
    grammar_dead_end.explain_dead_ends()
    template_deadline.limit_templates()
    temporary_files.own_temporary_files()
    child_processes.tie_children_to_this_process()


def _guard_server(config: VllmConfig) -> None:
    from vllm_plugin_lowbit.serving.patches import child_processes, http_middleware, server_exit

    http_middleware.add_middleware()
    server_exit.end_with_the_engine()
    parallel = config.parallel_config
    if parallel._api_process_count > 1 and parallel._api_process_rank >= 0:  # One of several.
        child_processes.end_with_parent()
