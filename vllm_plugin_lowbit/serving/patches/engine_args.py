"""Shows lowbit an engine's arguments before vLLM makes its config, and that config in each process.

No hook serves: a GPU's platform and worker are vLLM's own, and a plugin's entry point cannot tell
whose model this is. This can go when a quantization method gets both.
"""

from collections.abc import Callable
from typing import Any

from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.usage.usage_lib import UsageContext
from vllm.v1.worker.worker_base import WorkerBase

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


def in_each_process(see: Callable[[VllmConfig], None]) -> None:
    @patch(VllmConfig)
    def __post_init__(stock: Callable, self: VllmConfig) -> None:
        stock(self)
        see(self)

    @patch(WorkerBase)
    def __init__(stock: Callable, self: WorkerBase, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        see(self.vllm_config)

    __post_init__.install()
    __init__.install()
