"""Makes vLLM's LoRA managers pass over packed experts, and keep adapters in our store.

vLLM would wrap packed experts, which take no adapter, and its runners name the class that loads
adapters themselves. This can go once a quantization method can choose both.
"""

from collections.abc import Callable
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.lora import model_manager
from vllm.v1.worker import lora_model_runner_mixin

from vllm_plugin_lowbit.serving.adapters.fit import NO_EXPERTS
from vllm_plugin_lowbit.serving.adapters.store import AdapterStore
from vllm_plugin_lowbit.serving.layers.experts import LowbitMoEMethod
from vllm_plugin_lowbit.serving.ownership import is_ours
from vllm_plugin_lowbit.serving.patching import patch


@patch(lora_model_runner_mixin)
def LRUCacheWorkerLoRAManager(stock: type, config: VllmConfig, *args: Any) -> Any:
    return (AdapterStore if is_ours(config.model_config) else stock)(config, *args)


@patch(model_manager)
def is_supported_lora_module(
    stock: Callable, name: str, module: torch.nn.Module, *args: Any
) -> bool:
    return not _is_our_experts(module) and stock(name, module, *args)


@patch(model_manager.LoRAModelManager)
def _match_target_modules(stock: Callable, self: model_manager.LoRAModelManager, name: str) -> bool:
    is_match = stock(self, name)
    if is_match and _is_our_experts(self.model.get_submodule(name)):
        raise ValueError(f"--lora-target-modules names {name}, but {NO_EXPERTS}")
    return is_match


def _is_our_experts(module: torch.nn.Module) -> bool:
    experts = getattr(module, "routed_experts", None)
    return isinstance(getattr(experts, "quant_method", None), LowbitMoEMethod)
