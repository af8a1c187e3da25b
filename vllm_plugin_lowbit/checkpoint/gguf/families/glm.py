"""GLM-4.5 and its successors with experts, in GGUF."""

from typing import Literal

from pydantic import Field

from vllm_plugin_lowbit.checkpoint.gguf import places
from vllm_plugin_lowbit.checkpoint.gguf.families import routed
from vllm_plugin_lowbit.checkpoint.gguf.places import Biases, Config, Family, Place


class GlmSettings(routed.RoutedSettings):
    gating: Literal[2] = Field(2, alias="expert_gating_func")  # Sigmoid.

    @property
    def has_head_norms(self) -> bool:
        return "blk.0.attn_q_norm.weight" in self.shapes


def _layer(s: GlmSettings, index: int) -> dict[str, Place]:
    norms = places.HEAD_NORMS if s.has_head_norms else {}
    return places.RENAMED_NORM | norms | routed.mlp_places(s, index)


def _config(s: GlmSettings, common: Config) -> Config:
    # Left out, the factor would be a half.
    rope = {"partial_rotary_factor": 1.0} | common["rope_parameters"]
    return routed.config(s) | {"use_qk_norm": s.has_head_norms, "rope_parameters": rope}


FAMILY = Family(
    "glm4_moe",
    _layer,
    _config,
    rotates_part=True,
    biases=(Biases("attention_bias", places.QKV),),
    settings=GlmSettings,
)
