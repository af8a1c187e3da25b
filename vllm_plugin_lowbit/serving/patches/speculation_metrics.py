"""Has the server publish vLLM's metrics on drafts, which it does only with a speculative config.

This can go with `speculative_config.py`.
"""

from collections.abc import Callable
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.metrics.loggers import PrometheusStatLogger

from vllm_plugin_lowbit.serving.patches.speculative_config import with_draft_limit
from vllm_plugin_lowbit.serving.patching import patch


@patch(PrometheusStatLogger)
def __init__(
    stock: Callable, self: Any, vllm_config: VllmConfig, *args: Any, **kwargs: Any
) -> None:
    stock(self, with_draft_limit(vllm_config), *args, **kwargs)
    self.vllm_config = vllm_config
