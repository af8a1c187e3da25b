"""LFM2, Granite 4 and Nemotron-H in GGUF. Their layers without attention have 0 key heads."""

from typing import Literal

from pydantic import Field, field_validator

from vllm_plugin_lowbit.checkpoint.gguf.families.plain import GRANITE_MOE, SigmoidSettings, sigmoid
from vllm_plugin_lowbit.checkpoint.gguf.places import NUMBERED, PAIRED, Config, Family
from vllm_plugin_lowbit.checkpoint.gguf.settings import Count, Size, for_each_layer


class HybridSettings(SigmoidSettings):
    all_kv_heads: list[Count] = Field(alias="attention.head_count_kv")
    inners: list[Count] = Field(alias="feed_forward_length")
    window: Literal[0] = Field(0, alias="attention.sliding_window")
    taps: Size = Field(3, alias="shortconv.l_cache")
    rotates: bool = Field(True, alias="rope.scaling.finetuned")
    expert_latent: Count = Field(0, alias="moe_latent_size")

    _lists = field_validator("all_kv_heads", "inners", mode="before")(for_each_layer)

    def kinds(self, recurrent: str) -> list[str]:
        return ["full_attention" if n else recurrent for n in self.all_kv_heads[: self.layers]]


def _lfm_2(s: HybridSettings, common: Config) -> Config:
    return {
        "layer_types": s.kinds("conv"),
        "conv_L_cache": s.taps,
        "block_auto_adjust_ff_dim": False,  # The file has the width that this gave.
    }


def _lfm_2_with_experts(s: HybridSettings, common: Config) -> Config:
    is_corrected = s.has("exp_probs_b", ending="bias")
    return _lfm_2(s, common) | sigmoid(s, common) | {"use_expert_bias": is_corrected}


LFM_2 = Family("lfm2", _lfm_2, settings=HybridSettings)
LFM_2_MOE = Family("lfm2_moe", _lfm_2_with_experts, settings=HybridSettings, renames=NUMBERED)


def _granite(s: HybridSettings, common: Config) -> Config:
    return {
        "layer_types": s.kinds("linear_attention"),
        "position_embedding_type": "rope" if s.rotates else "nope",
        "shared_intermediate_size": s.shared_inner if s.experts else s.inner,
        "mamba_expand": s.linear_values // s.hidden,
        "mamba_n_heads": s.linear_value_heads,
        "mamba_d_head": s.linear_values // s.linear_value_heads,
        "mamba_n_groups": s.linear_key_heads,
        "mamba_d_state": s.linear_key_size,
        "mamba_d_conv": s.linear_taps,
    }


GRANITE_WITH_EXPERTS = GRANITE_MOE._replace(
    model_type="granitemoehybrid", config=_granite, settings=HybridSettings
)
GRANITE = GRANITE_WITH_EXPERTS._replace(
    parts={"input_linear": ("ffn_gate", "ffn_up"), "output_linear": ("ffn_down",)}
)


def _nemotron(s: HybridSettings, common: Config) -> Config:
    """Each layer is only one of the three."""
    mlp = "moe" if s.experts else "mlp"
    kinds = zip(s.kinds("linear_attention"), s.inners, strict=False)
    return sigmoid(s, common) | {
        "layers_block_type": [mlp if inner else kind for kind, inner in kinds],
        "mamba_num_heads": s.linear_value_heads,
        "mamba_head_dim": s.linear_values // s.linear_value_heads,
        "n_groups": s.linear_key_heads,
        "ssm_state_size": s.linear_key_size,
        "conv_kernel": s.linear_taps,
        "moe_shared_expert_intermediate_size": s.shared_inner,
        "moe_latent_size": s.expert_latent or None,
    }


NEMOTRON = Family("nemotron_h", _nemotron, settings=HybridSettings, rows=PAIRED)
