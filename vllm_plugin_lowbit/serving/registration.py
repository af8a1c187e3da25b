"""Tells vLLM about the plugin. Nothing here changes a run that does not use it."""

import functools

from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.model_loader import register_model_loader

from vllm_plugin_lowbit.installation import NAME
from vllm_plugin_lowbit.serving import seams
from vllm_plugin_lowbit.serving.config import LowbitConfig
from vllm_plugin_lowbit.serving.loader import StrictLoader
from vllm_plugin_lowbit.serving.server import brief_log, start_failures


@functools.cache
def register_with_vllm() -> None:
    brief_log.shorten_log()
    seams.install(seams.Process.ANY)
    register_quantization_config(NAME)(LowbitConfig)
    register_model_loader(NAME)(StrictLoader)
    start_failures.pass_on_causes()
