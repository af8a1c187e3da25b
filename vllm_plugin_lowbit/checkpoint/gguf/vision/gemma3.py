"""Gemma 3's tower, which is SigLIP."""

from collections.abc import Mapping
from typing import ClassVar

import transformers
from transformers import PreTrainedTokenizerFast, ProcessorMixin

from vllm_plugin_lowbit.checkpoint.gguf.places import Config
from vllm_plugin_lowbit.checkpoint.gguf.vision.tower import Plain, Tower, with_bias

ROOT, PROJECTOR = "vision_tower.vision_model.", "multi_modal_projector."
USUALLY_MERGED = 4


class Gemma3Tower(Tower):
    kind = "gemma3"
    block_prefix = f"{ROOT}encoder.layers."
    in_blocks: ClassVar = {
        **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "out")},
        **{"ln1": "layer_norm1", "ln2": "layer_norm2", "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"},
    }
    plain: ClassVar = {
        **with_bias("v.patch_embd", f"{ROOT}embeddings.patch_embedding"),
        **with_bias("v.post_ln", f"{ROOT}post_layernorm"),
        "v.position_embd.weight": Plain(f"{ROOT}embeddings.position_embedding.weight"),
        "mm.input_projection.weight": Plain(f"{PROJECTOR}mm_input_projection_weight"),
        "mm.soft_emb_norm.weight": Plain(f"{PROJECTOR}mm_soft_emb_norm.weight", lambda x: x - 1),
    }
    markers: ClassVar = {
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image_soft_token>",
    }

    def undo_conversion(self) -> None:
        self.undo_swap_of_up_and_down()

    def markers_in(self, vocabulary: set[str]) -> dict[str, str]:
        """Many files end before the soft token. Any other will do, since only its place counts."""
        is_there = self.markers["image_token"] in vocabulary
        return dict(self.markers) | ({} if is_there else {"image_token": "<pad>"})

    @property
    def _tokens(self) -> int:
        keys = self.keys
        return (keys.image_size // keys.patch_size // (keys.merged or USUALLY_MERGED)) ** 2

    def config(self, text: Config, ids: Mapping[str, int]) -> Config:
        keys = self.keys
        tower = {
            **{"model_type": "siglip_vision_model", "vision_use_head": False},
            **{"hidden_size": keys.hidden, "intermediate_size": keys.inner},
            **{"num_hidden_layers": keys.blocks, "num_attention_heads": keys.heads},
            **{"image_size": keys.image_size, "patch_size": keys.patch_size},
            "layer_norm_eps": keys.epsilon,
        }
        return {
            **{"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"]},
            **{"text_config": text, "vision_config": tower, "mm_tokens_per_image": self._tokens},
            **{f"{name}_index": index for name, index in ids.items()},
        }

    def processor(self, tokenizer: PreTrainedTokenizerFast) -> ProcessorMixin:
        size = dict.fromkeys(("height", "width"), self.keys.image_size)
        images = transformers.Gemma3ImageProcessor(size=size, **self.colours())
        return transformers.Gemma3Processor(images, tokenizer, image_seq_length=self._tokens)
