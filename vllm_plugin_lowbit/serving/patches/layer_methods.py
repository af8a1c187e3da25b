"""Taking over layers that a model builds without the quantization config, before they load."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import GateLinear
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.models.utils import StageMissingLayer

from vllm_plugin_lowbit.formats.rounding import is_in_tower
from vllm_plugin_lowbit.serving.layers.embedding import adopt, tie
from vllm_plugin_lowbit.serving.layers.linear import LowbitLinearMethod
from vllm_plugin_lowbit.serving.loading.matrix_loader import WeightSource


def adopt_routers(
    model: torch.nn.Module,
    new_source: Callable[[], WeightSource],
    stored_names: Callable[[], Iterable[str]],
) -> None:
    """Takes those that are stored quantized.

    The others stay vLLM's, because some models read a router's `weight` themselves.
    """
    routers: dict[str, Any] = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, GateLinear) and layer.is_unquantized
    }
    suffixes = new_source().format.suffixes
    names = stored_names() if routers and suffixes else ()
    endings = {tuple(name.split(".")[-2:]) for name in names}
    for name, router in routers.items():
        if any((name.rpartition(".")[2], suffix) in endings for suffix in suffixes):
            # On a GPU, each of these lets the layer multiply by `weight` itself.
            shortcuts = [flag for flag in vars(router) if flag.startswith("allow_")]
            for flag in ("is_unquantized", *shortcuts):
                setattr(router, flag, False)
            _adopt_linear(router, name, new_source())


def adopt_towers(model: torch.nn.Module, new_source: Callable[[], WeightSource]) -> None:
    """For a CPU, where PyTorch would multiply them on one thread and in slow 16-bit floats."""
    for name, layer in model.named_modules():
        is_vllms = isinstance(getattr(layer, "quant_method", None), UnquantizedLinearMethod)
        if is_vllms and is_in_tower(name):
            _adopt_linear(layer, name, new_source())


def _adopt_linear(layer: Any, name: str, source: WeightSource) -> None:
    own = getattr(layer, "input_size_per_partition", layer.input_size), layer.output_partition_sizes
    layer.quant_method = LowbitLinearMethod(source, name, {})
    layer.quant_method.create_weights(
        layer, *own, layer.input_size, layer.output_size, layer.params_dtype
    )


def adopt_heads(
    model: torch.nn.Module, new_source: Callable[[], WeightSource], with_embeddings: bool
) -> None:
    """An embedding is taken too on request, or if it serves as the head or is tied to it."""
    heads, embeddings = _heads_and_embeddings(model)
    for head in heads + embeddings if with_embeddings or not heads else heads:
        for embedding in embeddings:
            if head in heads and embedding.weight is head.weight:
                tie(head, embedding, new_source())
        adopt(head, new_source())


def forget_absent_heads(model: torch.nn.Module) -> None:
    """A pooling model's head is a stand-in, which would pass on the real one's method."""
    for layer in model.modules():
        if isinstance(layer, StageMissingLayer):
            vars(layer)["quant_method"] = None


def share_equal_heads(model: torch.nn.Module) -> None:
    """Drops the second copy where a checkpoint stores its tied embedding twice."""
    for pair in itertools.product(*_heads_and_embeddings(model)):
        head, embedding = (getattr(layer.quant_method, "weights", []) for layer in pair)
        alike = head and embedding and head[0].layout == embedding[0].layout
        if alike and torch.equal(head[0].data, embedding[0].data):
            head[0] = embedding[0]


def _heads_and_embeddings(model: torch.nn.Module) -> tuple[list[Any], list[Any]]:
    layers = [layer for layer in model.modules() if isinstance(layer, VocabParallelEmbedding)]
    heads = [layer for layer in layers if isinstance(layer, ParallelLMHead)]
    return heads, [layer for layer in layers if layer not in heads]
