"""Which of our methods serves which of vLLM's layers, and the log line that sums them up."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch.utils._pytree import tree_leaves
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from vllm_plugin_lowbit.formats import Format, Unquantized
from vllm_plugin_lowbit.kernels import backends
from vllm_plugin_lowbit.serving.layers import adoption
from vllm_plugin_lowbit.serving.layers.base import PackedMethod
from vllm_plugin_lowbit.serving.layers.embedding import LowbitEmbeddingMethod
from vllm_plugin_lowbit.serving.layers.experts import LowbitMoEMethod
from vllm_plugin_lowbit.serving.layers.linear import LowbitLinearMethod
from vllm_plugin_lowbit.serving.layers.logits import suppress_tokens
from vllm_plugin_lowbit.serving.loading.matrix_loader import LoadSettings
from vllm_plugin_lowbit.serving.loading.model_files import stored_sizes
from vllm_plugin_lowbit.serving.models import (
    deepseek,
    gpt_oss,
    granite,
    llama4,
    mistral,
    phimoe,
    routing,
)


def method_for(
    layer: torch.nn.Module,
    prefix: str,
    settings: LoadSettings,
    fused_names: Mapping[str, Sequence[str]],
) -> QuantizeMethodBase | None:
    if isinstance(layer, LinearBase):
        if settings.is_gpu and deepseek.is_fp8_indexer_key(settings.format, prefix):
            return deepseek.IndexerKeyMethod(settings, prefix, fused_names)
        return LowbitLinearMethod(settings, prefix, fused_names)
    if isinstance(layer, VocabParallelEmbedding):
        return LowbitEmbeddingMethod(settings, prefix)
    if isinstance(layer, RoutedExperts) and settings.options.experts == "cpu":
        from vllm_plugin_lowbit.serving.layers.host_experts import HostMoEMethod

        return HostMoEMethod(settings, layer.moe_config)
    if isinstance(layer, RoutedExperts):
        return LowbitMoEMethod(settings, layer.moe_config)
    return None


def complete_model(model: torch.nn.Module, config: ModelConfig, settings: LoadSettings) -> None:
    """Once it is built, and before it loads."""
    adoption.forget_absent_heads(model)
    phimoe.drop_absent_biases(model, config.hf_config)
    suppress_tokens(model, config.hf_config)
    with_embeddings = (
        config.word_embeddings_untied_by_checkpoint or settings.format.packs_embeddings
    )
    adoption.adopt_heads(model, settings, with_embeddings, config.runner_type == "pooling")
    if not settings.is_dummy:
        adoption.adopt_routers(model, settings, partial(stored_sizes, config))
    if not settings.is_gpu:
        adoption.adopt_towers(model, settings)
        adoption.adopt_latent_heads(model, settings)
        mistral.tabulate_temperature(model, config.max_model_len)
        routing.apply_corrections(model)
    granite.complete_expert_names(model)
    gpt_oss.replace_loading(model, config.hf_config)
    llama4.complete_attention(model, config.max_model_len, settings.is_gpu)


def summarize(model: torch.nn.Module, format_: Format, config: VllmConfig) -> str:
    ours = our_methods(model)
    schemes = sum((method.loader.schemes for method in ours), Counter[str]())
    matrices = ", ".join(f"{count} x {scheme}" for scheme, count in schemes.most_common())
    kernels = ", ".join(sorted({name for method in ours for name in method.kernel_names}))
    device = torch.device(config.device_config.device_type)
    machine = backends.backend_for(device).describe(device)
    name = format_.quant_method
    if isinstance(format_, Unquantized):
        is_rounded = any(method.loader.has_rounded for method in ours)
        name = "floats, rounded on load" if is_rounded else "floats"
    return f"{name} ({matrices}); {kernels}; {machine}"


def packed_bytes(model: torch.nn.Module) -> int:
    return sum(tensor.nbytes for tensor in packed_tensors(model))


def packed_tensors(model: torch.nn.Module) -> list[torch.Tensor]:
    """A head that is tied to its embedding comes once."""
    tensors: list[torch.Tensor] = []
    for method in our_methods(model):
        tensors += filter(torch.is_tensor, tree_leaves([*method.weights, *method.stacks]))
        for layer in method.stock:
            tensors += layer.state_dict().values()
    return list({tensor.data_ptr(): tensor for tensor in tensors}.values())


def our_methods(model: torch.nn.Module) -> list[PackedMethod]:
    """In the order of their layers."""
    methods = dict.fromkeys(getattr(module, "quant_method", None) for module in model.modules())
    return [method for method in methods if isinstance(method, PackedMethod)]
