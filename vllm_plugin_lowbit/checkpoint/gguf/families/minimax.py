"""MiniMax-M2 in GGUF. Its norms of q and k span all the heads."""

from typing import Literal

from pydantic import Field

from vllm_plugin_lowbit.checkpoint.gguf import places
from vllm_plugin_lowbit.checkpoint.gguf.families import routed
from vllm_plugin_lowbit.checkpoint.gguf.places import Config, Family, Place
from vllm_plugin_lowbit.checkpoint.gguf.settings import Settings

MOE = "block_sparse_moe."
NORMS = {
    "attn_q_norm": Place("self_attn.q_norm", lambda s: (s.heads * s.head_size,)),
    "attn_k_norm": Place("self_attn.k_norm", lambda s: (s.kv_heads * s.head_size,)),
}
EXPERTS = places.experts(MOE, names=("w1", "w3", "w2")) | routed.correction(MOE)


class MinimaxSettings(Settings):
    gating: Literal[2] = Field(2, alias="expert_gating_func")


def _config(s: MinimaxSettings, common: Config) -> Config:
    return {
        "intermediate_size": s.expert_inner or s.inner,
        "num_local_experts": s.experts,
        "num_experts_per_tok": s.chosen_experts,
        "rotary_dim": s.rotated or s.head_size,
        "scoring_func": {2: "sigmoid"}[s.gating],
        "use_routing_bias": True,
    }


FAMILY = Family(
    "minimax_m2",
    places.ATTENTION | NORMS | EXPERTS,
    _config,
    rotates_part=True,
    settings=MinimaxSettings,
)
