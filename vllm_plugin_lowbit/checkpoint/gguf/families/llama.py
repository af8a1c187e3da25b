"""Llama, Mixtral, Mistral and Granite in GGUF, whose q and k have their rows reordered."""

from typing import Literal

from pydantic import Field

from vllm_plugin_lowbit.checkpoint.gguf import places
from vllm_plugin_lowbit.checkpoint.gguf.places import Biases, Config, Family
from vllm_plugin_lowbit.checkpoint.gguf.settings import NotNegative, Settings


def _mixtral(s: Settings, common: Config) -> Config:
    return {
        "sliding_window": s.sliding_window,
        "num_local_experts": s.experts,
        "num_experts_per_tok": s.chosen_experts,
    }


def _mistral(s: Settings, common: Config) -> Config:
    if common["attention_bias"] or common["mlp_bias"]:  # transformers' Mistral can have none.
        return {"model_type": "llama"}
    if not s.temperature:
        return {"sliding_window": s.sliding_window}
    temperature = {
        "llama_4_scaling_beta": s.temperature,
        "original_max_position_embeddings": s.original_context or s.context,
    }
    return {
        "sliding_window": s.sliding_window,
        "model_type": "ministral3",
        "rope_parameters": common["rope_parameters"] | temperature,
    }


LLAMA = Family(
    "llama",
    places.ATTENTION | places.MLP,
    pairs_rotated_rows=True,
    biases=(*places.ATTENTION_BIASES, Biases("mlp_bias", tuple(places.MLP))),
)
MISTRAL = LLAMA._replace(model_type="mistral", config=_mistral)
MIXTRAL_LAYER = places.ATTENTION | places.experts("block_sparse_moe.", names=("w1", "w3", "w2"))
MIXTRAL = Family("mixtral", MIXTRAL_LAYER, _mixtral, pairs_rotated_rows=True)


class GraniteSettings(Settings):
    attention_scale: NotNegative = Field(0, alias="attention.scale")
    embedding_scale: NotNegative = 0
    residual_scale: NotNegative = 0
    logit_scale: NotNegative = 0
    # In this family false means no RoPE at all, which its config cannot say.
    rotates: Literal[True] = Field(True, alias="rope.scaling.finetuned")


def _granite(s: GraniteSettings, common: Config) -> Config:
    return {
        "attention_multiplier": s.attention_scale or s.head_size**-0.5,
        "embedding_multiplier": s.embedding_scale or 1.0,
        "residual_multiplier": s.residual_scale or 1.0,
        "logits_scaling": s.logit_scale or 1.0,
    }


GRANITE = LLAMA._replace(model_type="granite", config=_granite, settings=GraniteSettings)
