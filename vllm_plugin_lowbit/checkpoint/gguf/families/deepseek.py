"""Latent attention in GGUF: DeepSeek V2 to V3.2, Kimi K2 and GLM-5."""

from typing import Literal, Self

from pydantic import Field, model_validator

from vllm_plugin_lowbit.checkpoint.gguf.places import Config, Family
from vllm_plugin_lowbit.checkpoint.gguf.settings import Count, Settings, Size

UNSTATED, SIGMOID = 0, 2  # Values of `expert_gating_func`, in which 1 is softmax.
CONTEXT_OF_GLM_5_2 = 1 << 20


class DeepseekSettings(Settings):
    gating: Literal[0, 1, 2] = Field(0, alias="expert_gating_func")
    normalizes_routing: bool = Field(False, alias="expert_weights_norm")
    query_rank: Count = Field(0, alias="attention.q_lora_rank")
    latent: Size = Field(alias="attention.kv_lora_rank")
    rotated: Size = Field(alias="rope.dimension_count")
    key_size: Size = Field(alias="attention.key_length")
    value_size: Size = Field(alias="attention.value_length")
    # Files with the two halves give the latent's sizes above, and a head's here.
    own_key_size: Count = Field(0, alias="attention.key_length_mla")
    own_value_size: Count = Field(0, alias="attention.value_length_mla")

    @model_validator(mode="after")
    def _undo_the_converters_tenth(self) -> Self:
        """The file has only one of YaRN's two weights, which are equal in every such model."""
        stated = vars(self)  # Not as attributes, which would count as using them.
        stated["yarn_gain"] = stated["yarn_damping"] = round(10 * stated["yarn_damping"], 6)
        return self

    @property
    def is_sigmoid(self) -> bool:
        """Only such a router has a correction, and older files say no more."""
        has_correction = self.has("exp_probs_b", ending="bias")
        return self.gating == SIGMOID or (self.gating == UNSTATED and has_correction)

    @property
    def head_size(self) -> int:
        return self.rotated

    @property
    def key_and_value(self) -> tuple[int, int]:
        """Of a head, without the rotated part of its key."""
        stated = self.key_size, self.value_size
        return (self.own_key_size or stated[0]) - self.rotated, self.own_value_size or stated[1]


def _config(s: DeepseekSettings, common: Config) -> Config:
    router = {"model_type": "deepseek_v3", "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
    if not s.is_sigmoid:
        method = "group_limited_greedy" if s.groups > 1 else "greedy"
        router = {"model_type": "deepseek_v2", "scoring_func": "softmax", "topk_method": method}
    attention = {
        "num_key_value_heads": s.heads,
        "q_lora_rank": s.query_rank or None,
        "kv_lora_rank": s.latent,
        "qk_rope_head_dim": s.rotated,
        **dict(zip(("qk_nope_head_dim", "v_head_dim"), s.key_and_value, strict=True)),
    }
    return router | attention


FAMILY = Family("deepseek_v3", _config, settings=DeepseekSettings)


class SparseSettings(DeepseekSettings):
    gating: Literal[0, 2] = Field(2, alias="expert_gating_func")
    index_heads: Size = Field(alias="attention.indexer.head_count")
    index_size: Size = Field(alias="attention.indexer.key_length")
    chosen_keys: Size = Field(alias="attention.indexer.top_k")
    stated_indexers: list[bool] = Field([], alias="attention.indexer.types")

    @property
    def indexers(self) -> list[bool]:
        """For each layer, whether it chooses its keys itself or takes an earlier layer's choice."""
        stored = [f"blk.{layer}.indexer.proj.weight" in self.shapes for layer in range(self.layers)]
        return self.stated_indexers[: self.layers] or stored

    def obstacle(self) -> str | None:
        if self.context < CONTEXT_OF_GLM_5_2 or self.stated_indexers or not all(self.indexers):
            return None
        return "does not say which of its layers share an indexer"


def _sparse(s: SparseSettings, common: Config) -> Config:
    return _config(s, common) | {
        "model_type": common["model_type"],
        "index_n_heads": s.index_heads,
        "index_head_dim": s.index_size,
        "index_topk": s.chosen_keys,
    }


def _glm_5(s: SparseSettings, common: Config) -> Config:
    pattern = "".join("F" if is_own else "S" for is_own in s.indexers)
    return _sparse(s, common) | {"index_topk_pattern": pattern}


def _unused_indexers(s: SparseSettings) -> list[str]:
    return [f"blk.{layer}.indexer." for layer, is_own in enumerate(s.indexers) if not is_own]


V3_2 = Family("deepseek_v32", _sparse, settings=SparseSettings, named_as="glm-dsa")
GLM_5 = Family("glm_moe_dsa", _glm_5, settings=SparseSettings, spare=_unused_indexers)
