"""Shows lowbit the engine's config in each process: as it is finished, and as a worker gets it.

No hook serves, since a GPU's platform and worker are vLLM's own, and a plugin's entry point cannot
tell whose model this is. This can go with the patches that it is used to install.
"""

import functools
from collections.abc import Callable
from typing import Any

from vllm.config import VllmConfig


def in_each_process(see: Callable[[VllmConfig], None]) -> None:
    from vllm.v1.worker.worker_base import WorkerBase

    finish_config, start_worker = VllmConfig.__post_init__, WorkerBase.__init__

    @functools.wraps(finish_config)
    def __post_init__(self: VllmConfig) -> None:
        finish_config(self)
        see(self)

    @functools.wraps(start_worker)
    def __init__(self: WorkerBase, *args: Any, **kwargs: Any) -> None:
        start_worker(self, *args, **kwargs)
        see(self.vllm_config)

    VllmConfig.__post_init__ = __post_init__  # type: ignore[method-assign]
    WorkerBase.__init__ = __init__  # type: ignore[method-assign]
