"""The towers of Qwen2-VL, Qwen2.5-VL, Qwen3-VL and Qwen3.5."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
import transformers
from transformers import PreTrainedTokenizerFast, ProcessorMixin

from vllm_plugin_lowbit.checkpoint.gguf.container import Container
from vllm_plugin_lowbit.checkpoint.gguf.places import Config
from vllm_plugin_lowbit.checkpoint.gguf.vision.tower import Plain, Tower, TowerKeys, with_bias

ROOT = "model.visual."
FRAMES = ("v.patch_embd.weight", "v.patch_embd.weight.1")
# Qwen3-VL also hands the results of some inner blocks to the language model's first layers.
TAP = re.compile(r"v\.deepstack\.(?P<block>\d{1,4})\.(?P<part>norm|fc1|fc2)\.(?P<ending>\w+)")
USUALLY_MERGED = 2
ATTENTION = {"ln1": "norm1", "attn_qkv": "attn.qkv", "attn_out": "attn.proj", "ln2": "norm2"}


class QwenTower(Tower):
    """The file has the two frames of its patches' embedding apart."""

    block_prefix = f"{ROOT}blocks."
    markers: ClassVar = {
        **{"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"},
        **{"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"},
    }
    # By the type of the file's text alone: that of the whole model, and the start of its class.
    models: ClassVar[Mapping[str, tuple[str, str]]]
    interleaves_axes: ClassVar[bool] = False
    # The least and the most pixels. The file does not record them, so these are the original's.
    image_sizes: ClassVar[tuple[int, int]]
    video_sizes: ClassVar[tuple[int, int]]
    processors: ClassVar[tuple[str, str]]  # transformers' classes for all of it, and for videos.

    def __init__(self, file: Container, keys: TowerKeys, text_file: Container) -> None:
        """What is missing shows here, where the model can still be served without images."""
        super().__init__(file, keys, text_file)
        self._settings = self.own_settings()
        # RoPE shares its pairs among time, height and width, which only an image tells apart.
        key = f"{text_file.architecture}.rope.dimension_sections"
        if not isinstance(sections := text_file.metadata.get(key), list):
            raise text_file.error(f"has no {key}, which an image needs")
        self._axes = {"mrope_section": sections[:3], "mrope_interleaved": self.interleaves_axes}

    def undo_conversion(self) -> None:
        first, second = (self.stored.pop(name, None) for name in FRAMES)
        if not (first and second) or first[:2] != second[:2] or len(first.shape) != 4:
            raise self.file.error(f"needs {' and '.join(FRAMES)}, of one type and shape")
        shape = (*first.shape[:2], len(FRAMES), *first.shape[2:])
        data = torch.stack([first.data, second.data], 2)
        self.stored[FRAMES[0]] = first._replace(shape=shape, data=data)

    def own_settings(self) -> Config:
        raise NotImplementedError

    def config(self, text: Config, ids: Mapping[str, int]) -> Config:
        keys, (model_type, name) = self.keys, self.models[text["model_type"]]
        rope = text["rope_parameters"] | self._axes
        text = text | {"model_type": f"{model_type}_text", "rope_parameters": rope}
        tower = {
            **{"depth": keys.blocks, "num_heads": keys.heads, "patch_size": keys.patch_size},
            **{"spatial_merge_size": keys.merged or USUALLY_MERGED, **self._settings},
        }
        return {
            **{"model_type": model_type, "architectures": [f"{name}ForConditionalGeneration"]},
            **{"text_config": text, "vision_config": tower},
            **{f"{name}_id": index for name, index in ids.items()},
        }

    def processor(self, tokenizer: PreTrainedTokenizerFast) -> ProcessorMixin:
        patches = {"patch_size": self.keys.patch_size, **self.colours()}
        patches["merge_size"] = self.keys.merged or USUALLY_MERGED
        images, videos = (
            {"size": {"shortest_edge": least, "longest_edge": most}, **patches}
            for least, most in (self.image_sizes, self.video_sizes)
        )
        whole, for_videos = (getattr(transformers, name) for name in self.processors)
        return whole(transformers.Qwen2VLImageProcessor(**images), tokenizer, for_videos(**videos))


class Qwen2Tower(QwenTower):
    kind = "qwen2vl_merger"
    models: ClassVar = {"qwen2": ("qwen2_vl", "Qwen2VL")}
    in_blocks: ClassVar = ATTENTION | {"ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"}
    matrices: ClassVar = {f"mm.{number}": f"{ROOT}merger.mlp.{number}" for number in (0, 2)}
    plain: ClassVar = {
        FRAMES[0]: Plain(f"{ROOT}patch_embed.proj.weight"),
        **with_bias("v.post_ln", f"{ROOT}merger.ln_q"),
    }
    image_sizes = video_sizes = (4 * 28 * 28, 16384 * 28 * 28)
    processors = ("Qwen2VLProcessor", "Qwen2VLVideoProcessor")

    def undo_conversion(self) -> None:
        super().undo_conversion()
        self.undo_swap_of_up_and_down()
        for name in [name for name in self.stored if ".attn_q." in name]:
            self._join(*(name.replace("_q.", f"_{part}.") for part in ("qkv", "q", "k", "v")))

    def _join(self, joined: str, *names: str) -> None:
        parts: list[Any] = [self.stored.pop(name, None) for name in names]
        if not all(parts) or len({part[:2] for part in parts}) > 1:
            raise self.file.error(f"needs {', '.join(names)}, of one type and shape")
        rows, *rest = parts[0].shape
        data = torch.cat([part.data for part in parts])
        self.stored[joined] = parts[0]._replace(shape=(len(parts) * rows, *rest), data=data)

    def inner_size(self) -> int:
        """The file's key for it holds the language model's width, or 0."""
        if (up := self.stored.get("v.blk.0.ffn_up.weight")) is None:
            raise self.file.error("has no v.blk.0.ffn_up.weight")
        return up.shape[0]

    def own_settings(self) -> Config:
        keys, ratio = self.keys, self.inner_size() // self.keys.hidden
        return {"embed_dim": keys.hidden, "hidden_size": keys.outputs, "mlp_ratio": ratio}


class Qwen25Tower(Qwen2Tower):
    kind = "qwen2.5vl_merger"
    models: ClassVar = {"qwen2": ("qwen2_5_vl", "Qwen2_5_VL")}
    in_blocks: ClassVar = ATTENTION | {f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")}
    processors = ("Qwen2_5_VLProcessor", "Qwen2VLVideoProcessor")

    def own_settings(self) -> Config:
        keys = self.keys
        if (period := keys.window_period) is None:
            raise self.file.error("has no clip.vision.n_wa_pattern")
        return {
            **{"hidden_size": keys.hidden, "intermediate_size": self.inner_size()},
            **{"out_hidden_size": keys.outputs, "window_size": keys.window, "tokens_per_second": 2},
            "fullatt_block_indexes": list(range(period - 1, keys.blocks, period)),
        }


class Qwen3Tower(QwenTower):
    kind = "qwen3vl_merger"
    models: ClassVar = {
        **{"qwen3": ("qwen3_vl", "Qwen3VL"), "qwen3_moe": ("qwen3_vl_moe", "Qwen3VLMoe")},
        "qwen3_5_text": ("qwen3_5", "Qwen3_5"),
        "qwen3_5_moe_text": ("qwen3_5_moe", "Qwen3_5Moe"),
    }
    in_blocks: ClassVar = ATTENTION | {"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"}
    matrices: ClassVar = {"mm.0": f"{ROOT}merger.linear_fc1", "mm.2": f"{ROOT}merger.linear_fc2"}
    plain: ClassVar = {
        **with_bias("v.patch_embd", f"{ROOT}patch_embed.proj"),
        **with_bias("v.post_ln", f"{ROOT}merger.norm"),
        "v.position_embd.weight": Plain(f"{ROOT}pos_embed.weight"),
    }
    interleaves_axes = True
    image_sizes, video_sizes = (1 << 16, 1 << 24), (1 << 12, 3 << 23)
    processors = ("Qwen3VLProcessor", "Qwen3VLVideoProcessor")

    def tapped_blocks(self) -> list[int]:
        return sorted({int(tap["block"]) for tap in map(TAP.fullmatch, self.stored) if tap})

    def name_of(self, stored: str) -> str:
        if not (tap := TAP.fullmatch(stored)):
            return super().name_of(stored)
        number, part = self.tapped_blocks().index(int(tap["block"])), tap["part"]
        layer = part if part == "norm" else f"linear_{part}"
        return f"{ROOT}deepstack_merger_list.{number}.{layer}.{tap['ending']}"

    def own_settings(self) -> Config:
        keys = self.keys
        return {
            **{"hidden_size": keys.hidden, "intermediate_size": keys.inner},
            **{"out_hidden_size": keys.outputs, "deepstack_visual_indexes": self.tapped_blocks()},
            "num_position_embeddings": (keys.image_size // keys.patch_size) ** 2,
        }
