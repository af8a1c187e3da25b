"""Decides from the model's own files whether a tied model stores a head.

vLLM looks into every .safetensors file in the folder, an adapter's or a damaged one too, and into
no .bin file, and it does not know a packed head. No hook runs before it. This can go when it asks
the loader.
"""

from collections.abc import Callable
from pathlib import Path

from vllm.config import ModelConfig

from vllm_plugin_lowbit.serving.loading.stored_files import stored_sizes
from vllm_plugin_lowbit.serving.loading.tied_head import is_matrix_of_head
from vllm_plugin_lowbit.serving.ownership import will_be_ours
from vllm_plugin_lowbit.serving.patching import patch


@patch(
    ModelConfig, where=lambda self: will_be_ours(self.quantization) and Path(self.model).is_dir()
)
def maybe_untie_word_embeddings(stock: Callable, self: ModelConfig) -> None:
    is_tied = getattr(self.hf_config, "tie_word_embeddings", False)
    if is_tied and any(map(is_matrix_of_head, stored_sizes(self))):
        for config in (self.hf_config, self.hf_config.get_text_config()):
            config.tie_word_embeddings = False
        self.word_embeddings_untied_by_checkpoint = True
