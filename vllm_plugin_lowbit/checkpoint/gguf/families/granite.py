"""Granite in GGUF: Llama with four multipliers."""

from typing import Literal

from pydantic import Field

from vllm_plugin_lowbit.checkpoint.gguf.families.llama import LLAMA
from vllm_plugin_lowbit.checkpoint.gguf.places import Config
from vllm_plugin_lowbit.checkpoint.gguf.settings import NotNegative, Settings


class GraniteSettings(Settings):
    attention_scale: NotNegative = Field(0, alias="attention.scale")
    embedding_scale: NotNegative = 0
    residual_scale: NotNegative = 0
    logit_scale: NotNegative = 0
    # In this family false means no RoPE at all, which its config cannot say.
    rotates: Literal[True] = Field(True, alias="rope.scaling.finetuned")


def _config(s: GraniteSettings, common: Config) -> Config:
    return {
        "attention_multiplier": s.attention_scale or s.head_size**-0.5,
        "embedding_multiplier": s.embedding_scale or 1.0,
        "residual_multiplier": s.residual_scale or 1.0,
        "logits_scaling": s.logit_scale or 1.0,
    }


FAMILY = LLAMA._replace(model_type="granite", config=_config, settings=GraniteSettings)
