"""Decides from the model's own files whether a tied model stores a head.

vLLM looks into every .safetensors file in the folder, an adapter's or a damaged one too, and into
no .bin file, and it does not know a packed head. No hook runs before it. This can go when it asks
the loader.
"""

import functools
from pathlib import Path

from vllm.config import ModelConfig

from vllm_plugin_lowbit.serving.loading.stored_files import stored_sizes
from vllm_plugin_lowbit.serving.loading.tied_head import is_matrix_of_head
from vllm_plugin_lowbit.serving.ownership import will_be_ours


def wrap_maybe_untie() -> None:
    maybe_untie = ModelConfig.maybe_untie_word_embeddings

    @functools.wraps(maybe_untie)
    def maybe_untie_word_embeddings(self: ModelConfig) -> None:
        if not will_be_ours(self.quantization) or not Path(self.model).is_dir():
            return maybe_untie(self)
        is_tied = getattr(self.hf_config, "tie_word_embeddings", False)
        if is_tied and any(map(is_matrix_of_head, stored_sizes(self))):
            for config in (self.hf_config, self.hf_config.get_text_config()):
                config.tie_word_embeddings = False
            self.word_embeddings_untied_by_checkpoint = True

    ModelConfig.maybe_untie_word_embeddings = maybe_untie_word_embeddings  # type: ignore[method-assign]
