"""Gemma 4's tower for images. Its matrices may have limits for their inputs and outputs."""

from collections.abc import Mapping
from typing import Any, ClassVar

import transformers
from transformers import PreTrainedTokenizerFast, ProcessorMixin

from vllm_plugin_lowbit.checkpoint.gguf.places import Config
from vllm_plugin_lowbit.checkpoint.gguf.vision.tower import Plain, Tower

ROOT = "model.vision_tower."
TOKENS, USUALLY_MERGED = 280, 3
# The file does not say whether an image's tokens see each other. In E2B and E4B they do not.
CAUSAL_WIDTHS = (1536, 2560)


class Gemma4Tower(Tower):
    kind = "gemma4v"
    block_prefix = f"{ROOT}encoder.layers."
    in_blocks: ClassVar = {
        **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
        **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
        **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
        "attn_out": "self_attn.o_proj",
        "ln1": "input_layernorm",
        "attn_post_norm": "post_attention_layernorm",
        "ln2": "pre_feedforward_layernorm",
        "ffn_post_norm": "post_feedforward_layernorm",
    }
    matrices: ClassVar = {"mm.input_projection": "model.embed_vision.embedding_projection"}
    plain: ClassVar = {
        "v.patch_embd.weight": Plain(
            f"{ROOT}patch_embedder.input_proj.weight", lambda x: x.movedim(1, -1).flatten(1)
        ),
        "v.position_embd.weight": Plain(f"{ROOT}patch_embedder.position_embedding_table"),
        **{f"v.std_{part}": Plain(f"{ROOT}std_{part}") for part in ("bias", "scale")},
    }
    markers: ClassVar = {
        **{"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"},
        **{"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"},
    }

    def name_in_block(self, layer: str, ending: str) -> str:
        is_matrix = layer.endswith("_proj") and ending == "weight"
        return f"{layer}.linear.weight" if is_matrix else f"{layer}.{ending}"

    def markers_in(self, vocabulary: set[str]) -> dict[str, str]:
        has_video = "<|video|>" in vocabulary  # Otherwise the processor adds it.
        return dict(self.markers) | ({"video_token": "<|video|>"} if has_video else {})

    def config(self, text: Config, ids: Mapping[str, int]) -> Config:
        keys, table = self.keys, self.stored.get("v.position_embd.weight")
        if table is None or len(table.shape) != 3:
            raise self.file.error("has no v.position_embd.weight of two tables")
        tower = {
            **{"hidden_size": keys.hidden, "intermediate_size": keys.inner},
            **{"num_attention_heads": keys.heads, "num_key_value_heads": keys.heads},
            **{"num_hidden_layers": keys.blocks, "head_dim": keys.hidden // keys.heads},
            **{"patch_size": keys.patch_size, "pooling_kernel_size": keys.merged or USUALLY_MERGED},
            **{"rms_norm_eps": keys.epsilon, "position_embedding_size": table.shape[1]},
            "default_output_length": TOKENS,
            "use_clipped_linears": any(name.endswith("input_min") for name in self.stored),
            "standardize": "v.std_bias" in self.stored,
        }
        if text["hidden_size"] not in CAUSAL_WIDTHS:
            text = text | {"use_bidirectional_attention": "vision"}
        return {
            **{"model_type": "gemma4", "architectures": ["Gemma4ForConditionalGeneration"]},
            **{"text_config": text, "vision_config": tower, "vision_soft_tokens_per_image": TOKENS},
            **{f"{name}_id": index for name, index in ids.items()},
        }

    def processor(self, tokenizer: PreTrainedTokenizerFast) -> ProcessorMixin:
        sizes: Any = {"patch_size": self.keys.patch_size}
        sizes["pooling_kernel_size"] = self.keys.merged or USUALLY_MERGED
        return transformers.Gemma4Processor(
            transformers.Gemma4AudioFeatureExtractor(),
            transformers.Gemma4ImageProcessor(**sizes),
            tokenizer,
            transformers.Gemma4VideoProcessor(**sizes),
        )
