"""Gemma 4 in GGUF: layers differ in their heads, their width, and whether they have keys."""

from pydantic import Field, field_validator

from vllm_plugin_lowbit.checkpoint.gguf.families.gemma3 import shared_config
from vllm_plugin_lowbit.checkpoint.gguf.places import Config, Family
from vllm_plugin_lowbit.checkpoint.gguf.settings import Count, Settings, Size, for_each_layer


class Gemma4Settings(Settings):
    """The inherited head size is that of full attention. Other sizes are the first layer's."""

    is_sliding: list[bool] = Field(alias="attention.sliding_window_pattern")
    inners: list[Size] = Field(alias="feed_forward_length")
    all_kv_heads: list[Size] = Field(alias="attention.head_count_kv")
    window_head_size: Size = Field(alias="attention.key_length_swa")
    shared_layers: Count = Field(0, alias="attention.shared_kv_layers")
    per_layer: Count = Field(0, alias="embedding_length_per_layer_input")

    @field_validator("inner", "stated_kv_heads", mode="before")
    @classmethod
    def _one_count(cls, value: object) -> object:
        return value[0] if isinstance(value, list) and value else value

    _lists = field_validator("is_sliding", "inners", "all_kv_heads", mode="before")(for_each_layer)

    @field_validator("is_sliding")
    @classmethod
    def _ends_with_full_attention(cls, value: list[bool]) -> list[bool]:
        if value and value[-1]:
            raise ValueError("the last layer must have full attention")
        return value

    @property
    def widens_shared(self) -> bool:
        return self.inners[-1] == 2 * self.inner

    @property
    def keys_are_values(self) -> bool:
        """In the layers with full attention."""
        keys, values = (f"blk.{self.is_sliding.index(False)}.attn_{x}.weight" for x in "kv")
        return keys in self.shapes and values not in self.shapes


def _spare(s: Gemma4Settings) -> list[str]:
    """A layer that uses another's keys and values may still have matrices for its own."""
    sharing = range(max(s.layers - s.shared_layers, 0), s.layers)
    return [f"blk.{layer}.attn_{part}." for layer in sharing for part in ("k", "v", "k_norm")]


def _config(s: Gemma4Settings, common: Config) -> Config:
    full = {"head_dim": s.head_size, "num_key_value_heads": s.all_kv_heads[-1]}
    return shared_config(s, common) | {
        "head_dim": s.window_head_size,
        "per_layer_config": {i: full for i, sliding in enumerate(s.is_sliding) if not sliding},
        "layer_types": [f"{'sliding' if each else 'full'}_attention" for each in s.is_sliding],
        "sliding_window": s.window,
        "hidden_size_per_layer_input": s.per_layer,
        "vocab_size_per_layer_input": s.vocabulary,
        "attention_k_eq_v": s.keys_are_values,
        "num_kv_shared_layers": s.shared_layers,
        "use_double_wide_mlp": s.widens_shared,
        "enable_moe_block": bool(s.experts),
        "num_experts": s.experts or None,
        "top_k_experts": s.chosen_experts or None,
        "moe_intermediate_size": s.expert_inner or None,
    }


FAMILY = Family("gemma4_text", _config, settings=Gemma4Settings, spare=_spare)
