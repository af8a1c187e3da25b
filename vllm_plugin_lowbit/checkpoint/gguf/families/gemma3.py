"""Gemma 3, as llama.cpp writes it and as Ollama does, and its kin Gemma 2 and EmbeddingGemma."""

from collections.abc import Callable
from typing import Literal, Self

from pydantic import Field, model_validator

from vllm_plugin_lowbit.checkpoint.gguf.places import Config, Family
from vllm_plugin_lowbit.checkpoint.gguf.settings import (
    Count,
    NotNegative,
    Positive,
    Settings,
    Size,
    either,
)

LAYERS_OF_1B, LAYERS_OF_27B, LAYERS_OF_GEMMA_2_27B = 26, 62, 46
LAYERS_WITH_SCALING = (34, 48, LAYERS_OF_27B)
SCALED_CONTEXT, SCALING = 131072, 8.0
GEMMA_2_SOFT_CAP = 30
PROJECTIONS = ("dense_2", "dense_3")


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


def _attention(s: Settings, layers_of_27b: int) -> Config:
    is_27b = s.layers == layers_of_27b  # The file does not say, so llama.cpp goes by this too.
    return {
        "query_pre_attn_scalar": s.hidden // s.heads if is_27b else s.head_size,
        "sliding_window": s.window or s.context,
        "layer_types": s.layer_types,
    }


def _gemma_3(s: Settings, common: Config) -> Config:
    return shared_config(s, common) | _attention(s, LAYERS_OF_27B)


GEMMA_3 = Family("gemma3_text", _gemma_3, settings=Gemma3Settings, norm_offset=1.0)


class Gemma2Settings(Settings):
    """The first files state neither the window nor the soft caps."""

    window: Count = Field(4096, alias="attention.sliding_window")
    window_pattern: Size | list[bool] = Field(2, alias="attention.sliding_window_pattern")
    soft_cap: NotNegative = Field(GEMMA_2_SOFT_CAP, alias="final_logit_softcapping")
    attention_cap: NotNegative = Field(50, alias="attn_logit_softcapping")


def _gemma_2(s: Gemma2Settings, common: Config) -> Config:
    return _attention(s, LAYERS_OF_GEMMA_2_27B) | {
        "final_logit_softcapping": float(s.soft_cap) or None,
        "attn_logit_softcapping": float(s.attention_cap) or None,
    }


GEMMA_2 = Family("gemma2", _gemma_2, settings=Gemma2Settings, norm_offset=1.0)


class EmbeddingSettings(Settings):
    """Gemma 3 without a causal mask, and with two matrices after its pooling."""

    rope_base: Positive = Field(1e6, alias="rope.freq_base")
    is_causal: Literal[False] = Field(False, alias="attention.causal")

    def obstacle(self) -> str | None:
        if all(f"{name}.weight" in self.shapes for name in PROJECTIONS):
            return None
        return (
            "lacks the matrices that follow its pooling, which llama.cpp's converter keeps only "
            "under --sentence-transformers-dense-modules"
        )


def _embedder(s: EmbeddingSettings, common: Config) -> Config:
    own = {"use_bidirectional_attention": not s.is_causal, "architectures": ["Gemma3TextModel"]}
    return _gemma_3(s, common) | own


EMBEDDER = GEMMA_3._replace(
    config=_embedder,
    settings=EmbeddingSettings,
    is_encoder=True,
    projections=PROJECTIONS,
)
