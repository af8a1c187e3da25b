"""Spares the first start on a CPU a whole import of vLLM.

vLLM looks at a model's class in another Python, lest the class start CUDA in this one. This can go
when it asks the platform.
"""

from collections.abc import Callable
from typing import Any

from vllm.model_executor.models import registry

from vllm_plugin_lowbit.serving.patching import patch


@patch(registry)
def _run_in_subprocess(stock: Callable, fn: Callable[[], Any]) -> Any:
    return fn()
