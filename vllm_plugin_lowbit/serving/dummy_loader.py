"""vLLM tests for `--load-format dummy` by its name, so importing this replaces that loader."""

import torch
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from vllm_plugin_lowbit.serving.loader import build_model
from vllm_plugin_lowbit.serving.log_lines import REPLACED_LOADER


class DummyLoader(DummyModelLoader):
    def create_model(
        self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = ""
    ) -> torch.nn.Module:
        create = super().create_model
        return build_model(create, vllm_config, model_config, prefix, self.load_config)[0]


with REPLACED_LOADER.dropped():
    register_model_loader("dummy")(DummyLoader)
