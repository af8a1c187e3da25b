"""Gives our methods to the layers that a model builds without the quantization config."""

from collections.abc import Callable, Iterable

import torch
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.fused_moe import GateLinear
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.models.utils import StageMissingLayer

from vllm_plugin_lowbit.formats.rounding import is_in_tower
from vllm_plugin_lowbit.serving.layers.embedding import (
    give_our_method,
    heads_and_embeddings,
    serve_as_head,
    tie,
)
from vllm_plugin_lowbit.serving.layers.latent_heads import LatentHeadsMethod, attend_in_one_call
from vllm_plugin_lowbit.serving.layers.linear import LowbitLinearMethod
from vllm_plugin_lowbit.serving.loading.matrix_loader import LoadSettings


def adopt_routers(
    model: torch.nn.Module,
    settings: LoadSettings,
    stored_names: Callable[[], Iterable[str]],
) -> None:
    """Takes those that are stored quantized.

    The others stay vLLM's, because some models read a router's `weight` themselves.
    """
    routers = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, GateLinear) and layer.is_unquantized
    }
    suffixes = settings.format.suffixes
    names = stored_names() if routers and suffixes else ()
    endings = {tuple(name.split(".")[-2:]) for name in names}
    for name, router in routers.items():
        if any((name.rpartition(".")[2], suffix) in endings for suffix in suffixes):
            # On a GPU, each of these lets the layer multiply by `weight` itself.
            shortcuts = [flag for flag in vars(router) if flag.startswith("allow_")]
            for flag in ("is_unquantized", *shortcuts):
                setattr(router, flag, False)
            _adopt_linear(router, name, settings)


def adopt_towers(model: torch.nn.Module, settings: LoadSettings) -> None:
    """For a CPU, where PyTorch would multiply them on one thread and in slow 16-bit floats."""
    for name, layer in model.named_modules():
        is_tower = isinstance(layer, LinearBase) and is_in_tower(name)
        if is_tower and isinstance(layer.quant_method, UnquantizedLinearMethod):
            _adopt_linear(layer, name, settings)


def adopt_latent_heads(model: torch.nn.Module, settings: LoadSettings) -> None:
    """For a CPU, whose attention takes `kv_b_proj` a head at a time."""
    for layer in model.modules():
        if isinstance(layer, MLAAttention):
            attend_in_one_call(layer)
            method = LatentHeadsMethod(settings, layer.qk_nope_head_dim, layer.v_head_dim)
            layer.kv_b_proj.quant_method = method
            method.create_weights(layer.kv_b_proj)


def _adopt_linear(layer: LinearBase, name: str, settings: LoadSettings) -> None:
    layer.quant_method = method = LowbitLinearMethod(settings, name, {})
    method.create_weights(layer)


def adopt_heads(
    model: torch.nn.Module, settings: LoadSettings, with_embeddings: bool, pools: bool
) -> None:
    """An embedding is taken too on request, or if it serves as the head or is tied to it."""
    heads, embeddings = heads_and_embeddings(model)
    are_heads = not (heads or pools)
    for head in heads + embeddings if with_embeddings or are_heads else heads:
        for embedding in embeddings:
            if head in heads and embedding.weight is head.weight:
                tie(head, embedding, settings)
        give_our_method(head, settings)
        if are_heads:
            serve_as_head(head)


def forget_absent_heads(model: torch.nn.Module) -> None:
    """A pooling model's head is a stand-in, which would pass on the real one's method."""
    for layer in model.modules():
        if isinstance(layer, StageMissingLayer):
            vars(layer)["quant_method"] = None
