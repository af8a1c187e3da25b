"""Which of our methods serves which of vLLM's layers."""

from collections.abc import Mapping, Sequence

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from vllm_plugin_lowbit.serving.layers.embedding import LowbitEmbeddingMethod
from vllm_plugin_lowbit.serving.layers.experts import LowbitMoEMethod
from vllm_plugin_lowbit.serving.layers.linear import LowbitLinearMethod
from vllm_plugin_lowbit.serving.loading.matrix_loader import LoadSettings
from vllm_plugin_lowbit.serving.models.deepseek_v32 import IndexerKeyMethod, is_fp8_indexer_key


def method_for(
    layer: torch.nn.Module,
    prefix: str,
    settings: LoadSettings,
    fused_names: Mapping[str, Sequence[str]],
) -> QuantizeMethodBase | None:
    if isinstance(layer, LinearBase):
        is_indexer = is_fp8_indexer_key(settings.format, prefix)
        return (IndexerKeyMethod if is_indexer else LowbitLinearMethod)(
            settings, prefix, fused_names
        )
    if isinstance(layer, VocabParallelEmbedding):
        return LowbitEmbeddingMethod(settings, prefix)
    if isinstance(layer, RoutedExperts):
        return LowbitMoEMethod(settings, layer.moe_config)
    return None
