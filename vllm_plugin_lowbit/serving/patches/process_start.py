"""Shows lowbit the engine's config in each process: as it is finished, and as a worker gets it.

No hook serves, since a GPU's platform and worker are vLLM's own, and a plugin's entry point cannot
tell whose model this is. This can go with the patches that it is used to install.
"""

from collections.abc import Callable
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.worker.worker_base import WorkerBase

from vllm_plugin_lowbit.serving.patching import patch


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
