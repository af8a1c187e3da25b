"""Tells vLLM about the plugin. Nothing here changes a run that does not use it."""

import functools

from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.model_loader import register_model_loader

from vllm_plugin_lowbit.installation import NAME
from vllm_plugin_lowbit.serving.config import LowbitConfig
from vllm_plugin_lowbit.serving.engine_patches import watch_for_lowbit_engines
from vllm_plugin_lowbit.serving.loader import StrictLoader
from vllm_plugin_lowbit.serving.patches.engine_args import wrap_create_engine_config
from vllm_plugin_lowbit.serving.patches.engine_start import guard_lowbit_engines
from vllm_plugin_lowbit.serving.patches.offline_hub_names import keep_tagged_names_offline
from vllm_plugin_lowbit.serving.patches.other_front_ends import refuse_unguarded_front_ends
from vllm_plugin_lowbit.serving.patches.temporary_files import mark_temporary_files


@functools.cache
def register_with_vllm() -> None:
    register_quantization_config(NAME)(LowbitConfig)
    register_model_loader(NAME)(StrictLoader)
    wrap_create_engine_config()
    keep_tagged_names_offline()
    guard_lowbit_engines()
    watch_for_lowbit_engines()
    refuse_unguarded_front_ends()
    mark_temporary_files()
