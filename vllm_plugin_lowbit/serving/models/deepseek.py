"""The FP8 key projection of DeepSeek-V3.2's indexer, which vLLM runs itself on a GPU."""

from typing import Any

import torch

from vllm_plugin_lowbit.formats import Format
from vllm_plugin_lowbit.formats.fp8 import Fp8Scheme
from vllm_plugin_lowbit.serving.layers.linear import LowbitLinearMethod
from vllm_plugin_lowbit.serving.loading.cuts import LinearCut, ShardId
from vllm_plugin_lowbit.serving.loading.placeholder import Placeholder
from vllm_plugin_lowbit.weight import QuantizedWeight, ceil_div

E4M3 = torch.float8_e4m3fn


def is_fp8_indexer_key(format_: Format, prefix: str) -> bool:
    if not prefix.endswith("indexer.wk") or format_.lists_as_skipped(prefix):
        return False
    return isinstance(format_.scheme_for(prefix), Fp8Scheme)


class IndexerKeyCut(LinearCut):
    codes: torch.nn.Parameter
    scales: torch.nn.Parameter

    def shares(
        self, parts: tuple[ShardId, ...], whole: QuantizedWeight
    ) -> dict[ShardId, QuantizedWeight]:
        if whole.scales and whole.codes.dtype != E4M3:
            problem = f"is {whole.codes.dtype}, but vLLM's indexer takes only {E4M3} or floats"
            raise self.stored(parts).error("weight", problem, "Use an e4m3 checkpoint.")
        self.codes.data.copy_(whole.codes)
        for grid in whole.scales:
            self.scales.data.copy_(grid.values.float())
        return super().shares(parts, whole)


class IndexerKeyMethod(LowbitLinearMethod):
    """Also keeps real tensors on the layer: without them, `bf16_linear` builds it unquantized."""

    cut_type = IndexerKeyCut
    cut: IndexerKeyCut

    def create_weights(self, layer: Any, *sizes: object, **attributes: object) -> None:
        super().create_weights(layer)
        rows, columns, device = layer.output_size, layer.input_size, self.settings.device
        block = getattr(self.settings.format.scheme_for(self.prefix), "block", None)
        layer.weight_block_size = list(block) if isinstance(block, tuple) else [1, columns]
        grid = list(map(ceil_div, (rows, columns), layer.weight_block_size))
        if not hasattr(layer, "weight_scale_inv"):
            layer.weight_scale_inv = Placeholder(requires_grad=False)
        layer.weight.data = torch.empty(rows, columns, dtype=E4M3, device=device)
        layer.weight_scale_inv.data = torch.empty(grid, dtype=torch.float32, device=device)
        self.cut.codes, self.cut.scales = layer.weight, layer.weight_scale_inv


def finish_indexer_keys(model: torch.nn.Module) -> set[str]:
    """vLLM's wrapper never finishes the method, so no missing scale would be named.

    Returns the parameters that this has accounted for.
    """
    names = set()
    for prefix, layer in model.named_modules():
        method = getattr(getattr(layer, "quant_method", None), "base", None)
        if isinstance(method, IndexerKeyMethod):
            method.loader.finish()
            names |= {f"{prefix}.{name}" for name, _ in layer.named_parameters()}
    return names
