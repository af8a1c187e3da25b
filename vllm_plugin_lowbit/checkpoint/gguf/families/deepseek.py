"""DeepSeek V2 and V3, R1 and Kimi K2 in GGUF, where `kv_b_proj` is stored as two halves."""

from typing import Any, Self

from pydantic import Field, model_validator

from vllm_plugin_lowbit.checkpoint.gguf import places
from vllm_plugin_lowbit.checkpoint.gguf.families import routed
from vllm_plugin_lowbit.checkpoint.gguf.places import Config, Family, Place
from vllm_plugin_lowbit.checkpoint.gguf.settings import Count, Size
from vllm_plugin_lowbit.formats.gguf.format import BLOCKS, KEY_BLOCKS, KEY_TYPE, TYPE


class DeepseekSettings(routed.RoutedSettings):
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

    @classmethod
    def _fields_from(cls, config: Any) -> dict[str, Any]:
        return super()._fields_from(config) | {
            "query_rank": config.q_lora_rank or 0,
            "latent": config.kv_lora_rank,
            "rotated": config.qk_rope_head_dim,
            "key_size": config.qk_nope_head_dim + config.qk_rope_head_dim,
            "value_size": config.v_head_dim,
        }

    @property
    def head_size(self) -> int:
        return self.rotated

    @property
    def key_and_value(self) -> tuple[int, int]:
        """Of a head, without the rotated part of its key."""
        stated = self.key_size, self.value_size
        return (self.own_key_size or stated[0]) - self.rotated, self.own_value_size or stated[1]


def _layer(s: DeepseekSettings, index: int) -> dict[str, Place]:
    key, value = s.key_and_value

    def place(name: str, *shape: int) -> Place:
        return Place(f"self_attn.{name}", lambda _: shape)

    queries = {"attn_q": place("q_proj", s.heads * (key + s.rotated), s.hidden)}
    if s.query_rank:
        queries = {
            "attn_q_a": place("q_a_proj", s.query_rank, s.hidden),
            "attn_q_a_norm": place("q_a_layernorm", s.query_rank),
            "attn_q_b": place("q_b_proj", s.heads * (key + s.rotated), s.query_rank),
        }
    widening = {"attn_kv_b": place("kv_b_proj", s.heads * (key + value), s.latent)}
    if s.own_key_size:
        keys, values = (s.heads, s.latent, key), (s.heads, value, s.latent)
        widening = {
            "attn_k_b": place("kv_b_proj", *keys)._replace(half=(KEY_BLOCKS, KEY_TYPE)),
            "attn_v_b": place("kv_b_proj", *values)._replace(half=(BLOCKS, TYPE)),
        }
    rest = {
        "attn_kv_a_mqa": place("kv_a_proj_with_mqa", s.latent + s.rotated, s.hidden),
        "attn_kv_a_norm": place("kv_a_layernorm", s.latent),
        "attn_output": place("o_proj", s.hidden, s.heads * value),
    }
    return places.NORMS | queries | widening | rest | routed.mlp_places(s, index)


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
    return routed.config(s) | router | attention


FAMILY = Family("deepseek_v3", _layer, _config, settings=DeepseekSettings)
