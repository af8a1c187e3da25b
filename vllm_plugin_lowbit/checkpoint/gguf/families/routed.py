"""DeepSeek's way of routing to experts, and GLM-4.5 and MiniMax-M2, which share it."""

from typing import Any, Final, Literal

from pydantic import Field

from vllm_plugin_lowbit.checkpoint.gguf import places
from vllm_plugin_lowbit.checkpoint.gguf.places import Biases, Config, Family, Place
from vllm_plugin_lowbit.checkpoint.gguf.settings import Count, NotNegative, Settings

UNSTATED: Final = 0  # Values of `expert_gating_func`, in which 1 is softmax.
SIGMOID: Final = 2
CORRECTION = "exp_probs_b"
MOE = "block_sparse_moe."
WHOLE_NORMS = {  # MiniMax's span all the heads.
    "attn_q_norm": Place("self_attn.q_norm", lambda s: (s.heads * s.head_size,)),
    "attn_k_norm": Place("self_attn.k_norm", lambda s: (s.kv_heads * s.head_size,)),
}


class RoutedSettings(Settings):
    dense_layers: Count = Field(0, alias="leading_dense_block_count")
    shared_experts: Count = Field(0, alias="expert_shared_count")
    gating: Literal[0, 1, 2] = Field(UNSTATED, alias="expert_gating_func")
    groups: Count = Field(1, alias="expert_group_count")
    chosen_groups: Count = Field(1, alias="expert_group_used_count")
    routing_scale: NotNegative = Field(1, alias="expert_weights_scale")
    normalizes_routing: bool = Field(False, alias="expert_weights_norm")

    @classmethod
    def _fields_from(cls, config: Any) -> dict[str, Any]:
        return super()._fields_from(config) | {
            "dense_layers": config.first_k_dense_replace,
            "shared_experts": config.n_shared_experts or 0,
            "expert_inner": config.moe_intermediate_size,
        }

    @property
    def is_sigmoid(self) -> bool:
        """Only such a router has a correction, and older files say no more."""
        has_correction = any(f".{CORRECTION}." in name for name in self.shapes)
        return self.gating == SIGMOID or (self.gating == UNSTATED and has_correction)


def correction(parent: str) -> dict[str, Place]:
    name = f"{parent}e_score_correction_bias"
    return {CORRECTION: Place(name, lambda s: (s.experts,), endings=(".bias", ""))}


def mlp_places(s: RoutedSettings, layer: int) -> dict[str, Place]:
    if layer < s.dense_layers:
        return places.MLP
    width = s.shared_experts * s.expert_inner
    shared = {
        "ffn_gate_shexp": Place("mlp.shared_experts.gate_proj", lambda _: (width, s.hidden)),
        "ffn_up_shexp": Place("mlp.shared_experts.up_proj", lambda _: (width, s.hidden)),
        "ffn_down_shexp": Place("mlp.shared_experts.down_proj", lambda _: (s.hidden, width)),
    }
    corrected = correction("mlp.gate.") if s.is_sigmoid else {}
    return places.experts("mlp.") | (shared if width else {}) | corrected


def config(s: RoutedSettings) -> Config:
    return {
        "first_k_dense_replace": s.dense_layers,
        "n_routed_experts": s.experts,
        "n_shared_experts": s.shared_experts,
        "num_experts_per_tok": s.chosen_experts,
        "moe_intermediate_size": s.expert_inner,
        "n_group": s.groups or 1,
        "topk_group": s.chosen_groups or 1,
        "routed_scaling_factor": float(s.routing_scale or 1),
        "norm_topk_prob": s.normalizes_routing,
    }


class GlmSettings(RoutedSettings):
    gating: Literal[2] = Field(2, alias="expert_gating_func")  # Sigmoid.

    @property
    def has_head_norms(self) -> bool:
        return "blk.0.attn_q_norm.weight" in self.shapes


def _glm_layer(s: GlmSettings, index: int) -> dict[str, Place]:
    norms = places.HEAD_NORMS if s.has_head_norms else {}
    return places.RENAMED_NORM | norms | mlp_places(s, index)


def _glm(s: GlmSettings, common: Config) -> Config:
    # Left out, the factor would be a half.
    rope = {"partial_rotary_factor": 1.0} | common["rope_parameters"]
    return config(s) | {"use_qk_norm": s.has_head_norms, "rope_parameters": rope}


GLM = Family(
    "glm4_moe",
    _glm_layer,
    _glm,
    rotates_part=True,
    biases=(Biases("attention_bias", places.QKV),),
    settings=GlmSettings,
)


class MinimaxSettings(Settings):
    gating: Literal[2] = Field(2, alias="expert_gating_func")


def _minimax(s: MinimaxSettings, common: Config) -> Config:
    return {
        "intermediate_size": s.expert_inner or s.inner,
        "num_local_experts": s.experts,
        "num_experts_per_tok": s.chosen_experts,
        "rotary_dim": s.rotated or s.head_size,
        "scoring_func": {2: "sigmoid"}[s.gating],
        "use_routing_bias": True,
    }


EXPERTS = places.experts(MOE, names=("w1", "w3", "w2")) | correction(MOE)
LAYER = places.ATTENTION | WHOLE_NORMS | EXPERTS
MINIMAX = Family("minimax_m2", LAYER, _minimax, rotates_part=True, settings=MinimaxSettings)
