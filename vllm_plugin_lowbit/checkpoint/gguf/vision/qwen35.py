"""Qwen3.5's tower. The file has the two frames of its patches' embedding apart."""

from collections.abc import Mapping
from typing import ClassVar

import torch
import transformers
from transformers import PreTrainedTokenizerFast, ProcessorMixin

from vllm_plugin_lowbit.checkpoint.gguf.places import Config
from vllm_plugin_lowbit.checkpoint.gguf.vision.tower import Plain, Tower, with_bias

ROOT = "model.visual."
FRAMES = ("v.patch_embd.weight", "v.patch_embd.weight.1")
USUALLY_MERGED = 2
# In pixels. The file does not record them, so these are the original's.
IMAGE_SIZES = {"shortest_edge": 1 << 16, "longest_edge": 1 << 24}
VIDEO_SIZES = {"shortest_edge": 1 << 12, "longest_edge": 3 << 23}


class Qwen35Tower(Tower):
    kind = "qwen3vl_merger"
    block_prefix = f"{ROOT}blocks."
    in_blocks: ClassVar = {
        **{"ln1": "norm1", "attn_qkv": "attn.qkv", "attn_out": "attn.proj"},
        **{"ln2": "norm2", "ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"},
    }
    matrices: ClassVar = {"mm.0": f"{ROOT}merger.linear_fc1", "mm.2": f"{ROOT}merger.linear_fc2"}
    plain: ClassVar = {
        **with_bias("v.patch_embd", f"{ROOT}patch_embed.proj"),
        **with_bias("v.post_ln", f"{ROOT}merger.norm"),
        "v.position_embd.weight": Plain(f"{ROOT}pos_embed.weight"),
    }
    markers: ClassVar = {
        **{"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"},
        **{"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"},
    }

    def undo_conversion(self) -> None:
        first, second = (self.stored.pop(name, None) for name in FRAMES)
        if not (first and second) or first[:2] != second[:2] or len(first.shape) != 4:
            raise self.file.error(f"needs {' and '.join(FRAMES)}, of one type and shape")
        shape = (*first.shape[:2], len(FRAMES), *first.shape[2:])
        data = torch.stack([first.data, second.data], 2)
        self.stored[FRAMES[0]] = first._replace(shape=shape, data=data)

    def config(self, text: Config, ids: Mapping[str, int]) -> Config:
        keys, model_type = self.keys, text["model_type"].removesuffix("_text")
        tower = {
            **{"hidden_size": keys.hidden, "intermediate_size": keys.inner},
            **{"depth": keys.blocks, "num_heads": keys.heads, "out_hidden_size": keys.outputs},
            **{"patch_size": keys.patch_size, "spatial_merge_size": keys.merged or USUALLY_MERGED},
            "num_position_embeddings": (keys.image_size // keys.patch_size) ** 2,
        }
        architecture = text["architectures"][0].replace("CausalLM", "ConditionalGeneration")
        return {
            **{"model_type": model_type, "architectures": [architecture]},
            **{"text_config": text, "vision_config": tower},
            **{f"{name}_id": index for name, index in ids.items()},
        }

    def processor(self, tokenizer: PreTrainedTokenizerFast) -> ProcessorMixin:
        sizes = {"patch_size": self.keys.patch_size, **self.colours()}
        sizes["merge_size"] = self.keys.merged or USUALLY_MERGED
        return transformers.Qwen3VLProcessor(
            transformers.Qwen2VLImageProcessor(size=IMAGE_SIZES, **sizes),
            tokenizer,
            transformers.Qwen3VLVideoProcessor(size=VIDEO_SIZES, **sizes),
        )
