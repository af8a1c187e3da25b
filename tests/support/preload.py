"""What the fork server does once, so that each engine test need not."""

import functools
import gc
import importlib.metadata
import importlib.util
import os
import sys

# A start asks for plugins several times, and each time every package's files would be read.
_scan = importlib.metadata.entry_points
_plugins_on = functools.cache(lambda *path: _scan())
importlib.metadata.entry_points = lambda **filters: _plugins_on(*sys.path).select(**filters)

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
IS_REHEARSAL = "LOWBIT_REHEARSAL" in os.environ
if IS_REHEARSAL:
    importlib.import_module("tests.rehearsal.cuda_platform").install()

import vllm  # noqa: E402
from transformers.conversion_mapping import get_checkpoint_conversion_mapping  # noqa: E402

FAMILIES = ("gemma3", "gemma4", "gpt_oss", "llama", "qwen2", "qwen3", "qwen3_5", "qwen3_moe")
MODULES = [
    "vllm.compilation.backends",
    "vllm.entrypoints.cli.serve",
    "vllm.entrypoints.llm",
    "vllm.model_executor.models.deepseek_v2",
    "vllm.model_executor.models.gemma4",
    "vllm.model_executor.models.gpt_oss",
    "vllm.model_executor.models.transformers",
    *["vllm.models.qwen3_5"] * bool(importlib.util.find_spec("torchvision")),
    "vllm.v1.engine.core",
    "vllm_plugin_lowbit.checkpoint.gguf.model",
    "vllm_plugin_lowbit.checkpoint.opening",
    "vllm_plugin_lowbit.cli",
    "vllm_plugin_lowbit.hf",
    "vllm_plugin_lowbit.kernels.cpu.backend",
    "vllm.v1.worker.gpu_worker" if IS_REHEARSAL else "vllm_plugin_lowbit.serving.cpu.worker",
    "vllm_plugin_lowbit.serving.methods",
    "pytest",  # A fork imports the module of the test that it runs.
    *(f"transformers.models.{family}.modeling_{family}" for family in FAMILIES),
]
for name in MODULES:
    importlib.import_module(name)

vllm.plugins.load_general_plugins()
vllm.model_executor.layers.quantization.get_quantization_config("lowbit")  # Imports them all.
# Only the first call of each is slow.
vllm.logger.configure_logging(vllm.config.LoggingConfig())
get_checkpoint_conversion_mapping("llama")
# Each of these would start another Python, which imports vLLM again for half a minute.
vllm.model_executor.models.registry._run_in_subprocess = lambda fn: fn()
vllm.utils.system_utils.cuda_is_in_bad_fork = lambda: False  # An import only asked for a GPU.
if "LOWBIT_EMULATOR" in os.environ:
    importlib.import_module("tests.emulator.device").install()
    importlib.import_module("tests.emulator.host_work")
if IS_REHEARSAL:
    importlib.import_module("tests.rehearsal.stand_ins")
gc.freeze()  # vLLM collects garbage several times a start, at a second each time otherwise.
gc.unfreeze = lambda: None  # And again as it stops.
