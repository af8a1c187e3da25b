"""vLLM's embeddings and output heads on packed weights."""

from typing import Any

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from vllm_plugin_lowbit import kernels
from vllm_plugin_lowbit.formats import StoredMatrix
from vllm_plugin_lowbit.kernels.dense import fused_linear
from vllm_plugin_lowbit.serving.loading.matrix_loader import WeightSource
from vllm_plugin_lowbit.serving.loading.placeholder import Placeholder, stored_name
from vllm_plugin_lowbit.serving.loading.precision import precision_of
from vllm_plugin_lowbit.weight import QuantizedWeight


class LowbitEmbeddingMethod(QuantizeMethodBase):
    """Tied layers share one method, and so one packed copy."""

    requires_device_loading = False

    def __init__(self, source: WeightSource, prefix: str) -> None:
        self.source = source
        self.weights: list[kernels.PackedWeight] = []
        self._prefix = prefix

    def create_weights(self, layer: Any, *sizes: Any, **attributes: Any) -> None:
        self._dtype = layer.params_dtype
        self._start = layer.shard_indices.org_vocab_start_index
        self._stop = layer.shard_indices.org_vocab_end_index
        self._padded_rows = layer.num_embeddings_per_partition
        name = self._prefix or ("lm_head" if isinstance(layer, ParallelLMHead) else "embed_tokens")
        self._matrix = StoredMatrix(name, layer.org_vocab_size, layer.embedding_dim)
        self._incoming = self.source.expect(self._matrix, self._pack)
        self.source.add_placeholders(layer, self._dtype, self._receive)

    def tie_weights(self, layer: Any, embed_tokens: Any) -> torch.nn.Module:
        tie(layer, embed_tokens, self.source)
        return layer

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        if not self.source.is_dummy:
            self._incoming.finish()
        elif not self.weights:
            self._pack(self.source.dummy(self._matrix, quantized=False))
        if isinstance(layer, ParallelLMHead):
            self.source.commit(self.weights, self._dtype)
        else:
            self.source.note_layouts(self.weights)

    def apply(
        self, layer: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        return fused_linear(x, self.weights, bias, self.source.options.activations)

    def embedding(self, layer: torch.nn.Module, ids: torch.Tensor) -> torch.Tensor:
        return kernels.embedding(ids, self.weights[0], self._dtype)

    def _receive(self, suffix: str, _: Placeholder, tensor: torch.Tensor) -> None:
        self._incoming.add(suffix, tensor, stored_name(tensor))

    def _pack(self, whole: QuantizedWeight) -> None:
        self.precision = precision_of(whole, self.source.format)
        if self._stop > self._start:
            self.weights = [
                self.source.pack(whole.slice_rows(self._start, self._stop), self._dtype)
            ]
        # vLLM pads the vocabulary. A part of its own saves copying the rest to add those rows.
        if padding := self._padded_rows - (self._stop - self._start):
            zeros = torch.zeros(padding, whole.in_features, dtype=self._dtype)
            self.weights.append(kernels.pack(QuantizedWeight(zeros), self.source.device))


def adopt(layer: Any, source: WeightSource) -> None:
    """Gives our method to a layer that was built without the quantization config."""
    if not isinstance(layer.quant_method, LowbitEmbeddingMethod):
        _set_method(layer, LowbitEmbeddingMethod(source, layer.prefix))
        layer.quant_method.create_weights(layer)


def tie(head: Any, embedding: Any, source: WeightSource) -> None:
    adopt(embedding, source)
    _set_method(head, embedding.quant_method)
    for name, placeholder in embedding.named_parameters(recurse=False):
        head.register_parameter(name, placeholder)


def _set_method(layer: Any, method: LowbitEmbeddingMethod) -> None:
    layer.quant_method = method
    # Both belong to vLLM's own method, and read `weight`.
    layer.use_fused_embedding = False
    vars(layer).pop("process_weights_after_loading", None)
