"""The log line that says what is being served, and how."""

from collections import Counter

import torch

from vllm_plugin_lowbit.kernels.cpu.library import describe
from vllm_plugin_lowbit.quantization.config import LowbitConfig


def summarize(model: torch.nn.Module, config: LowbitConfig) -> str:
    methods = {getattr(module, "quant_method", None) for module in model.modules()}
    sources = [source for method in methods if (source := getattr(method, "source", None))]
    schemes = sum((source.schemes for source in sources), Counter[str]())
    matrices = ", ".join(f"{count} x {scheme}" for scheme, count in schemes.most_common())
    has_integers = any(scheme.startswith(("int", "table")) for scheme in schemes)
    kernel = "int8" if has_integers and config.options.activations == "auto" else "float"
    return (
        f"lowbit: format {config.format.quant_method} ({matrices}); "
        f"CPU kernel with {kernel} activations; {describe()}"
    )
