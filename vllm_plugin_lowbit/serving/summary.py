"""The log line that says what is being served, and how."""

from collections import Counter

import torch

from vllm_plugin_lowbit.kernels import backends
from vllm_plugin_lowbit.serving.config import LowbitConfig
from vllm_plugin_lowbit.serving.layers.base import PackedMethod


def summarize(model: torch.nn.Module, config: LowbitConfig, device: torch.device) -> str:
    methods = {getattr(module, "quant_method", None) for module in model.modules()}
    ours = [method for method in methods if isinstance(method, PackedMethod)]
    schemes = sum((method.loader.schemes for method in ours), Counter[str]())
    matrices = ", ".join(f"{count} x {scheme}" for scheme, count in schemes.most_common())
    kernels = ", ".join(sorted({name for method in ours for name in method.kernel_names}))
    machine = backends.backend_for(device).describe(device)
    return f"lowbit: format {config.format.quant_method} ({matrices}); {kernels}; {machine}"
