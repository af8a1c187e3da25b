"""Gemma 4 in GGUF: layers differ in their heads, their width, and whether they have keys."""

from typing import Any

from pydantic import Field, ValidationInfo, field_validator

from vllm_plugin_lowbit.checkpoint.gguf import places
from vllm_plugin_lowbit.checkpoint.gguf.families.gemma3 import LAYER, shared_config
from vllm_plugin_lowbit.checkpoint.gguf.places import Config, Family, Place
from vllm_plugin_lowbit.checkpoint.gguf.settings import Count, Settings, Size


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

    @field_validator("is_sliding", "inners", "all_kv_heads", mode="before")
    @classmethod
    def _for_each_layer(cls, value: object, info: ValidationInfo) -> object:
        layers = info.data.get("blocks", 0)
        if isinstance(value, list) and len(value) != layers:
            raise ValueError(f"there are {layers} layers")
        return value if isinstance(value, list) else [value] * layers

    @field_validator("is_sliding")
    @classmethod
    def _ends_with_full_attention(cls, value: list[bool]) -> list[bool]:
        if value and value[-1]:
            raise ValueError("the last layer must have full attention")
        return value

    @classmethod
    def _fields_from(cls, config: Any) -> dict[str, Any]:
        layers = [config.per_layer_config[index] for index in range(config.num_hidden_layers)]
        return super()._fields_from(config) | {
            "is_sliding": [kind == "sliding_attention" for kind in config.layer_types],
            "inners": [config.intermediate_size] * len(layers),
            "all_kv_heads": [layer.num_key_value_heads for layer in layers],
            "key_size": layers[-1].head_dim,
            "window_head_size": layers[0].head_dim,
            "shared_layers": config.num_kv_shared_layers,
            "per_layer": config.hidden_size_per_layer_input,
        }

    @property
    def first_shared(self) -> int:
        return self.layers - self.shared_layers

    @property
    def widens_shared(self) -> bool:
        return self.inners[-1] == 2 * self.inner

    @property
    def keys_are_values(self) -> bool:
        """In the layers with full attention."""
        keys, values = (f"blk.{self.is_sliding.index(False)}.attn_{x}.weight" for x in "kv")
        return keys in self.shapes and values not in self.shapes

    def of_layer(self, index: int) -> Settings:
        """The sizes that the config will give it, so that any others fail the check of shapes."""
        is_sliding = self.is_sliding[index]
        is_wide = self.widens_shared and index >= self.first_shared
        sizes = {
            "key_size": self.window_head_size if is_sliding else self.head_size,
            "stated_kv_heads": self.all_kv_heads[self.is_sliding.index(is_sliding)],
            "inner": self.inner * (2 if is_wide else 1),
        }
        return self.model_copy(update=sizes)


BARE = ("", "")
SCALAR = {"layer_output_scale": Place("layer_scalar", lambda s: (1,), endings=(".weight", ""))}
EXPERTS = places.experts("", "router.proj") | {
    "ffn_gate_inp.scale": Place("router.scale", lambda s: (s.hidden,), endings=BARE),
    "ffn_down_exps.scale": Place("router.per_expert_scale", lambda s: (s.experts,), endings=BARE),
    "pre_ffw_norm_2": places.norm("pre_feedforward_layernorm_2"),
    "post_ffw_norm_1": places.norm("post_feedforward_layernorm_1"),
    "post_ffw_norm_2": places.norm("post_feedforward_layernorm_2"),
}


def _layer(s: Gemma4Settings, index: int) -> dict[str, Place]:
    parts = LAYER | SCALAR | (EXPERTS if s.experts else {})
    if s.per_layer:
        parts |= {
            "inp_gate": Place("per_layer_input_gate", lambda _: (s.per_layer, s.hidden)),
            "proj": Place("per_layer_projection", lambda _: (s.hidden, s.per_layer)),
            "post_norm": places.norm("post_per_layer_input_norm"),
        }
    if index >= s.first_shared:
        for part in ("attn_k", "attn_v", "attn_k_norm"):
            parts[part] = parts[part]._replace(is_needed=False)
    elif s.keys_are_values and not s.is_sliding[index]:
        del parts["attn_v"]
    own = s.of_layer(index)
    return {part: _sized_by(own, place) for part, place in parts.items()}


def _sized_by(settings: Settings, place: Place) -> Place:
    return place._replace(shape=lambda _: place.shape(settings))


def _outside_layers(s: Gemma4Settings) -> dict[str, Place]:
    width = s.layers * s.per_layer
    parts = {
        "per_layer_token_embd": Place("embed_tokens_per_layer", lambda _: (s.vocabulary, width)),
        "per_layer_model_proj": Place("per_layer_model_projection", lambda _: (width, s.hidden)),
        "per_layer_proj_norm": Place("per_layer_projection_norm", lambda _: (s.per_layer,)),
    }
    return parts if width else {}


def _config(s: Gemma4Settings, common: Config) -> Config:
    full = {"head_dim": s.head_size, "num_key_value_heads": s.of_layer(s.layers - 1).kv_heads}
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


FAMILY = Family(
    "gemma4_text",
    _layer,
    _config,
    outside_layers=_outside_layers,
    settings=Gemma4Settings,
    biases=places.ATTENTION_BIASES,
)
