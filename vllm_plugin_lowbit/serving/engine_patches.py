"""Installs the patches that an engine's config calls for, in each of its processes."""

import functools
from typing import Any

from vllm.config import VllmConfig

from vllm_plugin_lowbit.serving.ownership import is_ours
from vllm_plugin_lowbit.serving.patches.loopback import keep_one_host_on_loopback


def patch_process_for(config: VllmConfig) -> None:
    if config.model_config is not None:
        keep_one_host_on_loopback(config)
    if not is_ours(config.model_config):
        return
    # Imported late, so that a vLLM that does not use the plugin never loads them.
    from vllm_plugin_lowbit.serving.patches.weight_calls import refuse_weight_calls

    refuse_weight_calls()
    if config.lora_config is not None:
        from vllm_plugin_lowbit.serving.patches.adapter_admission import admit_adapters_first
        from vllm_plugin_lowbit.serving.patches.adapter_errors import report_refused_adapters

        admit_adapters_first()
        report_refused_adapters()


@functools.cache
def watch_for_lowbit_engines() -> None:
    """No hook serves, since a GPU's platform and worker are vLLM's own.

    The front end and the engine both finish a config, and each worker is handed one.
    """
    from vllm.v1.worker.worker_base import WorkerBase

    finish_config, start_worker = VllmConfig.__post_init__, WorkerBase.__init__

    @functools.wraps(finish_config)
    def __post_init__(self: VllmConfig) -> None:
        finish_config(self)
        patch_process_for(self)

    @functools.wraps(start_worker)
    def __init__(self: WorkerBase, *args: Any, **kwargs: Any) -> None:
        start_worker(self, *args, **kwargs)
        patch_process_for(self.vllm_config)

    VllmConfig.__post_init__ = __post_init__  # type: ignore[method-assign]
    WorkerBase.__init__ = __init__  # type: ignore[method-assign]
