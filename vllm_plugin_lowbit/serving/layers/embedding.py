"""vLLM's embeddings and output heads on packed weights."""

import hashlib
import itertools
from typing import Any

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from vllm_plugin_lowbit import kernels
from vllm_plugin_lowbit.kernels.backends import backend_for
from vllm_plugin_lowbit.kernels.dense import fused_linear
from vllm_plugin_lowbit.serving.layers.base import PackedMethod
from vllm_plugin_lowbit.serving.loading.cuts import VocabularyCut
from vllm_plugin_lowbit.serving.loading.matrix_loader import LoadSettings, MatrixLoader
from vllm_plugin_lowbit.serving.loading.placeholder import Placeholder
from vllm_plugin_lowbit.weight import QuantizedWeight

Vocabularies = list[VocabParallelEmbedding]


class LowbitEmbeddingMethod(PackedMethod, QuantizeMethodBase):
    """Tied layers share one method, and so one packed copy."""

    is_borrowed = False

    def __init__(self, settings: LoadSettings, prefix: str) -> None:
        self.settings, self._prefix = settings, prefix
        self.weights: list[kernels.PackedWeight] = []

    def create_weights(self, layer: Any, *sizes: object, **attributes: object) -> None:
        self.cut = VocabularyCut(layer, self._prefix)
        self.loader = MatrixLoader(self.settings, self.cut, layer.params_dtype)
        self._padding = layer.num_embeddings_per_partition - len(self.cut.rows), layer.embedding_dim
        self.add_placeholders(layer, self._receive)

    def tie_weights(self, layer: Any, embed_tokens: Any) -> torch.nn.Module:
        tie(layer, embed_tokens, self.settings)
        return layer

    def _receive(self, suffix: str, _: Placeholder, tensor: torch.Tensor) -> None:
        self.loader.receive((None,), suffix, tensor)

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.is_borrowed:
            return
        if not self.weights:
            self.loader.finish()
            self.weights = self.loader.take_joined()
            # vLLM pads the vocabulary. A part of its own saves copying the rest to add those rows.
            if (zeros := torch.zeros(self._padding, dtype=self.loader.dtype, device="cpu")).numel():
                self.weights.append(kernels.pack(QuantizedWeight(zeros), self.settings.device))
        dtypes = {self.loader.dtype, self.settings.engine.model_config.head_dtype}
        self.commit(self.weights, *dtypes if self.cut.is_head else ())
        if not isinstance(layer, ParallelLMHead):
            backend_for(self.settings.device).check_lookup(self.weights[0], self.loader.dtype)
        if self.settings.engine.speculative_config:
            # A draft is given the target's layer if their `weight` is equal, as two empty ones are.
            digest = hashlib.sha256(repr(self.weights[0].layout).encode())
            digest.update(self.weights[0].data.cpu().numpy().data)
            layer.weight.data = layer.weight.new_tensor(list(digest.digest()))

    def apply(
        self, layer: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        return fused_linear(x, self.weights, bias, self.settings.options.activations)

    def embedding(self, layer: torch.nn.Module, ids: torch.Tensor) -> torch.Tensor:
        return kernels.embedding(ids, self.weights[0], self.loader.dtype)


def give_our_method(layer: VocabParallelEmbedding, settings: LoadSettings) -> None:
    """For a layer that was built without the quantization config."""
    if not isinstance(layer.quant_method, LowbitEmbeddingMethod):
        _set_method(layer, LowbitEmbeddingMethod(settings, layer.prefix))
        layer.quant_method.create_weights(layer)


def tie(
    head: VocabParallelEmbedding, embedding: VocabParallelEmbedding, settings: LoadSettings
) -> None:
    give_our_method(embedding, settings)
    serve_as_head(embedding)
    _set_method(head, embedding.quant_method)
    for name, placeholder in embedding.named_parameters(recurse=False):
        head.register_parameter(name, placeholder)


def serve_as_head(embedding: Any) -> None:
    embedding.quant_method.cut.is_head = True


def _set_method(layer: VocabParallelEmbedding, method: QuantizeMethodBase) -> None:
    layer.quant_method = method
    # These two belong to vLLM's own method, and read `weight`.
    layer.use_fused_embedding = False
    vars(layer).pop("process_weights_after_loading", None)


def heads_and_embeddings(model: torch.nn.Module) -> tuple[Vocabularies, Vocabularies]:
    layers = [layer for layer in model.modules() if isinstance(layer, VocabParallelEmbedding)]
    heads: Vocabularies = [layer for layer in layers if isinstance(layer, ParallelLMHead)]
    return heads, [layer for layer in layers if layer not in heads]


def share_equal_heads(model: torch.nn.Module) -> None:
    """Drops the second copy where a checkpoint stores its tied embedding twice."""
    for head, embedding in itertools.product(*map(_packed_parts, heads_and_embeddings(model))):
        if head[0].layout == embedding[0].layout and torch.equal(head[0].data, embedding[0].data):
            head[0] = embedding[0]


def _packed_parts(layers: Vocabularies) -> list[list[kernels.PackedWeight]]:
    methods = (layer.quant_method for layer in layers)
    ours = (method for method in methods if isinstance(method, LowbitEmbeddingMethod))
    return [method.weights for method in ours if method.weights]


def await_the_targets(draft: torch.nn.Module) -> None:
    """vLLM will give a draft the target's head or embedding if it has stored none."""
    for layer in draft.modules():
        method = getattr(layer, "quant_method", None)
        if isinstance(method, LowbitEmbeddingMethod):
            method.is_borrowed = method.loader.is_untouched
