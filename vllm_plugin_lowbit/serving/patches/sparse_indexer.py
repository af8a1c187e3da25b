"""On our CPU platform, builds DeepSeek's models with our indexer.

vLLM's rounds to FP8 and scores with a GPU's kernels. This can go when it is a pluggable layer.
"""

from collections.abc import Callable
from typing import Any

from vllm.model_executor.models import deepseek_v2

from vllm_plugin_lowbit.serving.cpu.attention.indexer import LowbitIndexer
from vllm_plugin_lowbit.serving.patching import patch


@patch(deepseek_v2)
def Indexer(stock: Callable, *args: Any, **kwargs: Any) -> LowbitIndexer:
    return LowbitIndexer(*args, **kwargs)
