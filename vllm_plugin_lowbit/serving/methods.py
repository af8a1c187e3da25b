"""Which of our methods serves which of vLLM's layers, and the log line that sums them up."""

from collections import Counter
from collections.abc import Mapping, Sequence

import torch
from torch.utils._pytree import tree_leaves
from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from vllm_plugin_lowbit.kernels import backends
from vllm_plugin_lowbit.serving.layers.base import PackedMethod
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
        is_indexer = settings.is_gpu and is_fp8_indexer_key(settings.format, prefix)
        return (IndexerKeyMethod if is_indexer else LowbitLinearMethod)(
            settings, prefix, fused_names
        )
    if isinstance(layer, VocabParallelEmbedding):
        return LowbitEmbeddingMethod(settings, prefix)
    if isinstance(layer, RoutedExperts) and settings.options.experts == "cpu":
        from vllm_plugin_lowbit.serving.layers.host_experts import HostMoEMethod

        return HostMoEMethod(settings, layer.moe_config)
    if isinstance(layer, RoutedExperts):
        return LowbitMoEMethod(settings, layer.moe_config)
    return None


def summarize(model: torch.nn.Module, config: VllmConfig) -> str:
    ours, format_ = _our_methods(model), vars(config.quant_config)["format"]
    schemes = sum((method.loader.schemes for method in ours), Counter[str]())
    matrices = ", ".join(f"{count} x {scheme}" for scheme, count in schemes.most_common())
    kernels = ", ".join(sorted({name for method in ours for name in method.kernel_names}))
    device = torch.device(config.device_config.device_type)
    machine = backends.backend_for(device).describe(device)
    return f"{format_.quant_method} ({matrices}); {kernels}; {machine}"


def packed_bytes(model: torch.nn.Module) -> int:
    """A head that is tied to its embedding counts once."""
    attributes = (vars(method) for method in _our_methods(model))
    packed = (each for own in attributes for each in own.get("weights") or own.get("stacks", ()))
    tensors = [leaf for leaf in tree_leaves(list(packed)) if isinstance(leaf, torch.Tensor)]
    stock = (part for method in _our_methods(model) for part in method.stock)
    tensors += [each for part in stock for each in part.state_dict().values()]
    return sum({each.data_ptr(): each.nbytes for each in tensors}.values())


def _our_methods(model: torch.nn.Module) -> list[PackedMethod]:
    methods = {getattr(module, "quant_method", None) for module in model.modules()}
    return [method for method in methods if isinstance(method, PackedMethod)]
