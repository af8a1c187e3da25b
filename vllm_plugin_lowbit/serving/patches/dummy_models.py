"""Gives a model under `--load-format dummy` the patches that our own loader would.

vLLM tests for that format by its name, so a loader of ours cannot take its place. This can go when
a quantization config may see the whole model once it is built.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from vllm_plugin_lowbit.serving.patching import patch


@functools.cache
def after_each_dummy_model(call: Callable) -> None:
    @patch(DummyModelLoader)
    def create_model(
        stock: Callable,
        self: Any,
        vllm_config: VllmConfig,
        model_config: ModelConfig,
        prefix: str = "",
    ) -> torch.nn.Module:
        model = stock(self, vllm_config, model_config, prefix)
        call(model, vllm_config, model_config, self.load_config)
        return model

    create_model.install()
