"""A model whose config ties its head to its embedding, and whose files store the head anyway."""

from collections.abc import Callable, Collection
from pathlib import Path

import torch
from vllm.config import ModelConfig
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from vllm_plugin_lowbit.checkpoint.tensor_names import HEAD
from vllm_plugin_lowbit.formats.base import Tensors
from vllm_plugin_lowbit.serving.loading.model_files import stored_sizes
from vllm_plugin_lowbit.serving.ownership import will_be_ours

MATRIX_SUFFIXES = ("weight", "qweight", "weight_packed")


def is_matrix_of_head(name: str) -> bool:
    return bool((match := HEAD.search(name)) and match["suffix"] in MATRIX_SUFFIXES)


class TiedHead:
    """Holds on to the head's tensors and the embedding's, which cost no memory while mapped."""

    def __init__(self, config: ModelConfig) -> None:
        self._config = config
        self._is_stored = config.word_embeddings_untied_by_checkpoint
        self._is_tied = self._is_stored or getattr(config.hf_config, "tie_word_embeddings", False)
        self._head: dict[str, torch.Tensor] = {}
        self._tables: list[torch.Tensor] = []

    def seeing(self, tensors: Tensors) -> Tensors:
        for name, tensor in tensors:
            if self._is_tied and not name.endswith(".bias"):
                if HEAD.search(name):
                    self._head[name] = tensor
                elif tensor.is_cpu and tensor.shape[:1] == (self._config.get_vocab_size(),):
                    self._tables.append(tensor)
            yield name, tensor

    def withheld_if_absent(self, tensors: Tensors, model: torch.nn.Module) -> Tensors:
        """Gemma 2 multiplies by its embedding itself, and would stop at any tensor of a head."""
        has_head = any(
            isinstance(layer, ParallelLMHead) or HEAD.search(f"{name}.weight")
            for name, layer in model.named_modules(remove_duplicate=False)
        )
        return tensors if has_head else (each for each in tensors if each[0] not in self._head)

    def fill_embedding(
        self, model: torch.nn.Module, filled: Collection[torch.nn.Module]
    ) -> Collection[str]:
        """With the head, where only that is stored. Returns the names that it used."""
        empty = [
            layer
            for layer in model.modules()
            if isinstance(layer, VocabParallelEmbedding)
            and not isinstance(layer, ParallelLMHead)
            and layer not in filled
            and layer.org_vocab_size == self._config.get_vocab_size()
        ]
        if not self._is_stored or not empty:
            return ()
        for name, tensor in self._head.items():
            placeholder = getattr(empty[0], name.rpartition(".")[2])
            placeholder.weight_loader(placeholder, tensor)
        return self._head.keys()

    def is_copy(self, name: str) -> bool:
        """Whether it is a tensor of the head that repeats the embedding's."""
        head = self._head.get(name)
        return head is not None and any(
            head.dtype == table.dtype and torch.equal(head.cpu(), table) for table in self._tables
        )


def maybe_untie_word_embeddings(stock: Callable, self: ModelConfig) -> None:
    """vLLM looks into every .safetensors file, an adapter's too, and knows no packed head."""
    if not (will_be_ours(self.quantization) and Path(self.model).is_dir()):
        return stock(self)
    is_tied = getattr(self.hf_config, "tie_word_embeddings", False)
    if is_tied and any(map(is_matrix_of_head, stored_sizes(self))):
        for config in (self.hf_config, self.hf_config.get_text_config()):
            config.tie_word_embeddings = False
        self.word_embeddings_untied_by_checkpoint = True
