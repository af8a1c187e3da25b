"""A model's sizes and settings, as its GGUF metadata gives them."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field, ValidationInfo, field_validator

from vllm_plugin_lowbit.checkpoint.gguf.container import Keys

Size = Annotated[int, Field(gt=0, le=1 << 24)]
Count = Annotated[int, Field(ge=0, le=1 << 24)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NotNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]


def either(key: str, other: str, default: object = ...) -> Any:
    """A field whose key has another spelling, such as Ollama's."""
    return Field(default, validation_alias=AliasChoices(key, other))


def for_each_layer(value: object, info: ValidationInfo) -> object:
    """For a key that has either a list, or one value for all layers."""
    layers = info.data.get("blocks", 0)
    if isinstance(value, list) and len(value) != layers:
        raise ValueError(f"there are {layers} layers")
    return value if isinstance(value, list) else [value] * layers


class Settings(Keys):
    """Each alias follows the architecture's name and a dot."""

    blocks: Size = Field(alias="block_count")
    drafting_blocks: Count = Field(0, alias="nextn_predict_layers")  # The last ones.
    context: Size = Field(alias="context_length")
    hidden: Size = Field(alias="embedding_length")
    inner: Count = Field(0, alias="feed_forward_length")
    heads: Size = Field(alias="attention.head_count")
    stated_kv_heads: Size | None = Field(None, alias="attention.head_count_kv")
    key_size: Size | None = Field(None, alias="attention.key_length")
    epsilon: Positive = either("attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon")
    window: Count = Field(0, alias="attention.sliding_window")
    window_pattern: Size | list[bool] = Field(6, alias="attention.sliding_window_pattern")
    soft_cap: NotNegative = Field(0, alias="final_logit_softcapping")
    temperature: NotNegative = either("attention.temperature_scale", "rope.scaling_beta", 0)
    clamp: NotNegative = Field(0, alias="attention.clamp_kqv")
    attention_scale: NotNegative = Field(0, alias="attention.scale")
    embedding_scale: NotNegative = 0
    residual_scale: NotNegative = 0
    logit_scale: NotNegative = 0
    is_parallel: bool = Field(False, alias="use_parallel_residual")  # Attention beside the MLP.
    pooling: int = Field(0, alias="pooling_type")

    experts: Count = Field(0, alias="expert_count")
    chosen_experts: Count = Field(0, alias="expert_used_count")
    expert_inner: Count = Field(0, alias="expert_feed_forward_length")
    shared_inner: Count = Field(0, alias="expert_shared_feed_forward_length")
    normalizes_routing: bool = either("expert_weights_norm", "norm_top_k_prob", True)
    shared_experts: Count = Field(0, alias="expert_shared_count")
    dense_layers: Count = Field(0, alias="leading_dense_block_count")
    expert_interval: Count = Field(1, alias="interleave_moe_layer_step")
    groups: Count = Field(1, alias="expert_group_count")
    chosen_groups: Count = Field(1, alias="expert_group_used_count")
    routing_scale: NotNegative = Field(1, alias="expert_weights_scale")

    full_attention_interval: Size = 4
    recurrent_layers: list[bool] = Field([], alias="attention.recurrent_layers")
    linear_taps: Size = Field(1, alias="ssm.conv_kernel")
    linear_key_size: Size = Field(1, alias="ssm.state_size")
    linear_key_heads: Size = Field(1, alias="ssm.group_count")
    linear_value_heads: Size = Field(1, alias="ssm.time_step_rank")
    linear_values: Size = Field(1, alias="ssm.inner_size")

    rope_pattern: Size | list[bool] = Field(4, alias="attention.rope_pattern")
    rope_sections: list[Count] = Field([], alias="rope.dimension_sections")
    rotated: Size | None = Field(None, alias="rope.dimension_count")
    rope_base: Positive = Field(10000.0, alias="rope.freq_base")
    window_rope_base: Positive = Field(10000.0, alias="rope.freq_base_swa")
    rope_scaling: Literal["", "default", "none", "linear", "yarn", "longrope"] = Field(
        "linear", alias="rope.scaling.type"
    )
    rope_factor: NotNegative = Field(
        0, validation_alias=AliasChoices("rope.scaling.factor", "rope.scale_linear")
    )
    original_context: Count = Field(0, alias="rope.scaling.original_context_length")
    rope_attention_factor: Positive | None = Field(None, alias="rope.scaling.attn_factor")
    yarn_fast: NotNegative = either("rope.scaling.yarn_beta_fast", "rope.scaling.beta_fast", 0)
    yarn_slow: NotNegative = either("rope.scaling.yarn_beta_slow", "rope.scaling.beta_slow", 0)
    yarn_gain: NotNegative = Field(0, alias="rope.scaling.mscale")
    yarn_damping: NotNegative = either(
        "rope.scaling.yarn_log_multiplier", "rope.scaling.mscale_all_dim", 0
    )
    yarn_attention_factor: Positive | None = Field(None, alias="rope.scaling.yarn_attn_factor")
    yarn_extrapolation: float = either(
        "rope.scaling.yarn_ext_factor", "rope.scaling.extrapolation_factor", 1
    )
    yarn_truncates: bool = Field(True, alias="rope.scaling.yarn_truncate")

    # These two come from the tensors.
    vocabulary: int = 0
    shapes: dict[str, tuple[int, ...]] = Field({})

    @field_validator("stated_kv_heads", "inner", mode="before")
    @classmethod
    def _one_count(cls, value: object) -> object:
        """A file may list one for each layer, with 0 where a layer has no such part."""
        counts = set(value) - {0} if isinstance(value, list) else ()
        return next(iter(counts)) if len(counts) == 1 else value

    def has(self, *parts: str, ending: str = "weight") -> bool:
        """Whether any layer has one of these tensors."""
        ends = tuple(f".{part}.{ending}" for part in parts)
        return any(name.startswith("blk.") and name.endswith(ends) for name in self.shapes)

    @property
    def labels(self) -> int:
        """How many scores a classifier gives. Other models have none."""
        return 0

    def obstacle(self) -> str | None:
        """What the file lacks of the model that it was made from."""
        return None

    @property
    def layers(self) -> int:
        return self.blocks - self.drafting_blocks

    def is_recurrent(self, layer: int) -> bool:
        """In a family that has such layers."""
        by_interval = (layer + 1) % self.full_attention_interval != 0
        return self.recurrent_layers[layer] if layer < len(self.recurrent_layers) else by_interval

    @property
    def sliding_window(self) -> int | None:
        """In a family where every layer has it, or none."""
        return self.window if 0 < self.window < self.context else None

    @property
    def layer_types(self) -> list[str]:
        """In a family where some layers have a window."""
        pattern = self._by_layer(self.window_pattern)
        return [
            f"{'sliding' if slides and self.window else 'full'}_attention" for slides in pattern
        ]

    @property
    def rotating_layers(self) -> list[bool]:
        """In a family where some layers have no RoPE."""
        return self._by_layer(self.rope_pattern)

    def _by_layer(self, pattern: int | list[bool]) -> list[bool]:
        """A number means all layers but the last of so many."""
        if isinstance(pattern, list):
            return pattern[: self.layers]
        return [(layer + 1) % pattern != 0 for layer in range(self.layers)]

    @property
    def kv_heads(self) -> int:
        return self.stated_kv_heads or self.heads

    @property
    def head_size(self) -> int:
        return self.key_size or self.hidden // self.heads
