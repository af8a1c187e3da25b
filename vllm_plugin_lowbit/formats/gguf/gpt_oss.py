"""gpt-oss in GGUF, where gate and up are stored apart."""

from vllm_plugin_lowbit.formats.gguf.places import RENAMED_NORM, Config, Family, Place, experts
from vllm_plugin_lowbit.formats.gguf.settings import Settings

EXPERTS = experts("mlp.", "gate_proj", "up_proj", "down_proj", "router")
LAYER = (
    RENAMED_NORM
    | {part: place._replace(may_have_bias=True) for part, place in EXPERTS.items()}
    | {"attn_sinks": Place("self_attn.sinks", lambda s: (s.heads,), endings=(".weight", ""))}
)


def _config(s: Settings, common: Config) -> Config:
    kinds = ("sliding_attention", "full_attention")
    return {
        "intermediate_size": s.expert_inner or s.inner,
        "num_local_experts": s.experts,
        "num_experts_per_tok": s.chosen_experts,
        "sliding_window": s.window,
        "layer_types": [kinds[layer % 2] for layer in range(s.layers)],
        "attention_bias": True,
    }


FAMILY = Family(
    "gpt_oss",
    "GptOssForCausalLM",
    LAYER,
    _config,
    implied_keys=lambda keys: {"rope.scaling.yarn_truncate": False},
)
