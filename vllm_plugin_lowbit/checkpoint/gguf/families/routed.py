"""DeepSeek's layer of experts, which GLM shares: dense layers first, and some experts always on."""

from typing import Any, Final, Literal

from pydantic import Field

from vllm_plugin_lowbit.checkpoint.gguf import places
from vllm_plugin_lowbit.checkpoint.gguf.places import Config, Place
from vllm_plugin_lowbit.checkpoint.gguf.settings import Count, NotNegative, Settings

UNSTATED: Final = 0  # Values of `expert_gating_func`, in which 1 is softmax.
SIGMOID: Final = 2
CORRECTION = "exp_probs_b"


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
