"""What a process needs before it builds a model for our CPU platform."""

import importlib

import torch
from vllm.config import VllmConfig

from vllm_plugin_lowbit.serving.cpu import logits  # noqa: F401  # It registers its layer.
from vllm_plugin_lowbit.serving.patches.runner_ops import define_missing_runner_ops


def prepare_process(config: VllmConfig) -> None:
    define_missing_runner_ops()
    if config.model_config.is_hybrid:
        importlib.import_module("vllm_plugin_lowbit.serving.cpu.attention.gated_delta")
    if config.model_config.is_multimodal_model:
        importlib.import_module("vllm_plugin_lowbit.serving.cpu.towers")
    if hasattr(config.model_config.hf_text_config, "index_topk"):
        importlib.import_module("vllm_plugin_lowbit.serving.cpu.attention.indexer")
    torch.set_num_threads(1)  # Its OpenMP threads would spin on the cores that ours need.
    # Tracing the sampler's helpers for an eager backend would cost seconds and gain nothing.
    torch.compiler.set_stance("force_eager")
