"""Gemma 3 in GGUF, as llama.cpp writes it and as Ollama does."""

from collections.abc import Callable
from typing import Self

from pydantic import Field, model_validator

from vllm_plugin_lowbit.checkpoint.gguf import places
from vllm_plugin_lowbit.checkpoint.gguf.places import Config, Family
from vllm_plugin_lowbit.checkpoint.gguf.settings import Positive, Settings, either

LAYERS_OF_1B, LAYERS_OF_27B = 26, 62
LAYERS_WITH_SCALING = (34, 48, LAYERS_OF_27B)
SCALED_CONTEXT, SCALING = 131072, 8.0
GEMMA_2_SOFT_CAP = 30
NORMS = {
    "post_attention_norm": places.norm("post_attention_layernorm"),
    "ffn_norm": places.norm("pre_feedforward_layernorm"),
    "post_ffw_norm": places.norm("post_feedforward_layernorm"),
}
LAYER = places.ATTENTION | places.HEAD_NORMS | places.MLP | NORMS


def is_from_ollama(keys: Config) -> bool:
    """llama.cpp always writes the base and the epsilon, and has no key for a tower."""
    has_own_key = any(key.startswith(("rope.local.", "vision.", "mm.")) for key in keys)
    return has_own_key or not keys.keys() >= {"rope.freq_base", "attention.layer_norm_rms_epsilon"}


class Gemma3Settings(Settings):
    epsilon: Positive = Field(1e-6, alias="attention.layer_norm_rms_epsilon")
    rope_base: Positive = either("rope.freq_base", "rope.global.freq_base", 1e6)
    window_rope_base: Positive = either("rope.freq_base_swa", "rope.local.freq_base", 1e4)

    @model_validator(mode="wrap")
    @classmethod
    def _as_ollama_runs_it(cls, keys: Config, parse: Callable[[Config], Self]) -> Self:
        """Its files leave the scaling out and carry Gemma 2's soft cap. It mends both on loading.

        Other models of this architecture have no window, and mean what they say.
        """
        s = parse(keys)
        if not is_from_ollama(keys) or s.window >= s.context:
            return s
        is_scaled = s.layers in LAYERS_WITH_SCALING or s.context == SCALED_CONTEXT
        if is_scaled and s.rope_scaling == "linear" and not s.rope_factor:
            s.rope_factor = SCALING
        is_old_default = s.soft_cap == GEMMA_2_SOFT_CAP and "rope.freq_base" not in keys
        if is_old_default or s.layers == LAYERS_OF_1B:
            s.soft_cap = 0
        return s


def shared_config(s: Settings, common: Config) -> Config:
    """Gemma 4 has these keys too."""
    return {
        "final_logit_softcapping": s.soft_cap or None,
        "rope_parameters": {
            "full_attention": common["rope_parameters"],
            "sliding_attention": {"rope_type": "default", "rope_theta": s.window_rope_base},
        },
    }


def _config(s: Settings, common: Config) -> Config:
    is_27b = s.layers == LAYERS_OF_27B  # The file does not say, so llama.cpp goes by this too.
    return shared_config(s, common) | {
        "query_pre_attn_scalar": s.hidden // s.heads if is_27b else s.head_size,
        "sliding_window": s.window or s.context,
        "layer_types": s.layer_types,
    }


FAMILY = Family(
    "gemma3_text",
    LAYER,
    _config,
    norm_offset=1.0,
    biases=places.ATTENTION_BIASES,
    settings=Gemma3Settings,
)
