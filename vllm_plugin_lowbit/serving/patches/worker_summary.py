"""Lets the server ask each worker what it has loaded.

A worker extension is vLLM's hook, but there can be only one, and that is the user's. This can go
when a plugin may add its own.
"""

from vllm.v1.worker.worker_base import WorkerBase

from vllm_plugin_lowbit.serving.config import LowbitConfig

CALL = "lowbit_summary"


def add_summary_call() -> None:
    setattr(WorkerBase, CALL, _summary)


def _summary(worker: WorkerBase) -> tuple[str, int]:
    from vllm_plugin_lowbit.serving.methods import packed_bytes, summarize

    config, model = worker.vllm_config, worker.get_model()
    assert isinstance(config.quant_config, LowbitConfig)
    return summarize(model, config), packed_bytes(model)
