"""Gemma 2 in GGUF. The first files state neither the window nor the soft caps."""

from pydantic import Field

from vllm_plugin_lowbit.checkpoint.gguf import places
from vllm_plugin_lowbit.checkpoint.gguf.families.gemma3 import GEMMA_2_SOFT_CAP, NORMS
from vllm_plugin_lowbit.checkpoint.gguf.places import Config, Family
from vllm_plugin_lowbit.checkpoint.gguf.settings import Count, NotNegative, Settings, Size

LAYERS_OF_27B = 46


class Gemma2Settings(Settings):
    window: Count = Field(4096, alias="attention.sliding_window")
    window_pattern: Size | list[bool] = Field(2, alias="attention.sliding_window_pattern")
    soft_cap: NotNegative = Field(GEMMA_2_SOFT_CAP, alias="final_logit_softcapping")
    attention_cap: NotNegative = Field(50, alias="attn_logit_softcapping")


def _config(s: Gemma2Settings, common: Config) -> Config:
    is_27b = s.layers == LAYERS_OF_27B  # The file does not say, so llama.cpp goes by this too.
    return {
        "query_pre_attn_scalar": s.hidden // s.heads if is_27b else s.head_size,
        "sliding_window": s.window or s.context,
        "layer_types": s.layer_types,
        "final_logit_softcapping": float(s.soft_cap) or None,
        "attn_logit_softcapping": float(s.attention_cap) or None,
    }


FAMILY = Family(
    "gemma2",
    places.ATTENTION | places.MLP | NORMS,
    _config,
    norm_offset=1.0,
    settings=Gemma2Settings,
)
