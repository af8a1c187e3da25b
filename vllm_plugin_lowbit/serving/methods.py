"""Which of our methods serves which of vLLM's layers."""

from typing import TYPE_CHECKING

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from vllm_plugin_lowbit.serving.layers.embedding import LowbitEmbeddingMethod
from vllm_plugin_lowbit.serving.layers.experts import LowbitMoEMethod
from vllm_plugin_lowbit.serving.layers.linear import LowbitLinearMethod
from vllm_plugin_lowbit.serving.loading.cache_scales import scales_its_cache
from vllm_plugin_lowbit.serving.loading.matrix_loader import WeightSource
from vllm_plugin_lowbit.serving.models.deepseek_v32 import IndexerKeyMethod, is_fp8_indexer_key

if TYPE_CHECKING:
    from vllm_plugin_lowbit.serving.config import LowbitConfig


def method_for(
    layer: torch.nn.Module, prefix: str, config: "LowbitConfig"
) -> QuantizeMethodBase | None:
    source = WeightSource(config.format, config.options)
    if get_current_vllm_config().lora_config is not None:
        from vllm_plugin_lowbit.serving.patches.lora_manager import patch_lora_manager

        patch_lora_manager()
    if isinstance(layer, LinearBase):
        method = (
            IndexerKeyMethod if is_fp8_indexer_key(config.format, prefix) else LowbitLinearMethod
        )
        return method(source, prefix, config.packed_modules_mapping)
    if isinstance(layer, VocabParallelEmbedding):
        return LowbitEmbeddingMethod(source, prefix)
    if isinstance(layer, RoutedExperts):
        return LowbitMoEMethod(source, layer.moe_config)
    if config.format.has_fp8_cache_scales and scales_its_cache(layer):
        config.uses_cache_scales = True
        return BaseKVCacheMethod(config)
    return None
