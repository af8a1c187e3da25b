"""Routers that are stored quantized, in models that build them without the config."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import GateLinear

from vllm_plugin_lowbit.quantization.linear import LowbitLinearMethod
from vllm_plugin_lowbit.quantization.source import WeightSource


def adopt_routers(
    model: torch.nn.Module,
    new_source: Callable[[], WeightSource],
    stored_names: Callable[[], Iterable[str]],
) -> None:
    """The others stay vLLM's, because some models read a router's `weight` themselves."""
    routers: dict[str, Any] = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, GateLinear) and layer.is_unquantized
    }
    endings = {tuple(name.split(".")[-2:]) for name in stored_names()} if routers else set()
    for name, router in routers.items():
        source = new_source()
        if any((name.rpartition(".")[2], suffix) in endings for suffix in source.format.suffixes):
            inputs, outputs = router.input_size, router.output_size
            router.is_unquantized = False
            router.quant_method = LowbitLinearMethod(source, name, {})
            router.quant_method.create_weights(
                router, inputs, [outputs], inputs, outputs, router.params_dtype
            )
