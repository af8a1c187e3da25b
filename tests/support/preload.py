"""What the fork server imports once, so that each engine test need not."""

import gc
import importlib
import os

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"

import vllm.compilation.backends
import vllm.entrypoints.cli.serve
import vllm.entrypoints.llm
import vllm.model_executor.models.deepseek_v2
import vllm.model_executor.models.gemma4
import vllm.model_executor.models.gpt_oss
import vllm.model_executor.models.transformers
import vllm.models.qwen3_5
import vllm.v1.engine.core

import vllm_plugin_lowbit.serving.cpu.worker
import vllm_plugin_lowbit.serving.methods  # noqa: F401

vllm.plugins.load_general_plugins()
vllm.model_executor.layers.quantization.get_quantization_config("lowbit")  # Imports them all.
# Each of these would start another Python, which imports vLLM again for half a minute.
vllm.model_executor.models.registry._run_in_subprocess = lambda inspect_model: inspect_model()
vllm.utils.system_utils.cuda_is_in_bad_fork = lambda: False  # An import only asked for a GPU.
if "LOWBIT_EMULATOR" in os.environ:
    importlib.import_module("tests.emulator.device").install()
gc.freeze()  # vLLM collects garbage several times a start, at a second each time otherwise.
gc.unfreeze = lambda: None  # And again as it stops.
