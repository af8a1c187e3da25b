"""The FP8 key projection of DeepSeek-V3.2's indexer, which vLLM dequantizes and runs itself."""

from typing import Any

import torch

from vllm_plugin_lowbit.formats import Format
from vllm_plugin_lowbit.formats.fp8 import Fp8Scheme
from vllm_plugin_lowbit.serving.layers.linear import LowbitLinearMethod, Shards
from vllm_plugin_lowbit.serving.loading.placeholder import Placeholder
from vllm_plugin_lowbit.weight import QuantizedWeight, ceil_div

E4M3 = torch.float8_e4m3fn


def is_fp8_indexer_key(format_: Format, prefix: str) -> bool:
    if not prefix.endswith("indexer.wk") or format_.lists_as_skipped(prefix):
        return False
    return isinstance(format_.scheme_for(prefix), Fp8Scheme)


class IndexerKeyMethod(LowbitLinearMethod):
    """Also keeps real tensors on the layer: without them, `bf16_linear` builds it unquantized."""

    def create_weights(self, layer: Any, *sizes: Any, **attributes: Any) -> None:
        super().create_weights(layer, *sizes, **attributes)
        rows, columns, device = layer.output_size, layer.input_size, self.source.device
        block = getattr(self.source.format.scheme_for(self._prefix), "block", None)
        layer.weight_block_size = list(block) if isinstance(block, tuple) else [1, columns]
        grid = list(map(ceil_div, (rows, columns), layer.weight_block_size))
        if not hasattr(layer, "weight_scale_inv"):
            layer.weight_scale_inv = Placeholder(requires_grad=False)
        layer.weight.data = torch.empty(rows, columns, dtype=E4M3, device=device)
        layer.weight_scale_inv.data = torch.empty(grid, dtype=torch.float32, device=device)
        self._codes, self._scales = layer.weight, layer.weight_scale_inv

    def _pack(self, shards: Shards, stored: QuantizedWeight) -> None:
        if stored.scales and stored.codes.dtype != E4M3:
            problem = f"is {stored.codes.dtype}, but vLLM's indexer takes only {E4M3} or floats"
            raise self._matrix(shards).error("weight", problem, "Use an e4m3 checkpoint.")
        self._codes.data.copy_(stored.codes)
        for grid in stored.scales:
            self._scales.data.copy_(grid.values.float())
        super()._pack(shards, stored)


def finish_indexer_keys(model: torch.nn.Module) -> set[str]:
    """vLLM's wrapper never finishes the method, so no missing scale would be named.

    Returns the parameters that this has accounted for.
    """
    names = set()
    for prefix, layer in model.named_modules():
        method = getattr(getattr(layer, "quant_method", None), "base", None)
        if isinstance(method, IndexerKeyMethod):
            method.finish_reading()
            names |= {f"{prefix}.{name}" for name, _ in layer.named_parameters()}
    return names
