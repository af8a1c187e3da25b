"""Qwen2 and Qwen3 in GGUF."""

from vllm_plugin_lowbit.checkpoint.gguf import places
from vllm_plugin_lowbit.checkpoint.gguf.places import Biases, Config, Family
from vllm_plugin_lowbit.checkpoint.gguf.settings import Settings


def _with_experts(s: Settings, common: Config) -> Config:
    return {
        "num_experts": s.experts,
        "num_experts_per_tok": s.chosen_experts,
        "moe_intermediate_size": s.expert_inner or s.inner,
        "norm_topk_prob": s.normalizes_routing,
    }


QWEN2 = Family("qwen2", places.ATTENTION | places.MLP, biases=(Biases(None, places.QKV),))
BIASES = (places.ATTENTION_BIASES[0]._replace(only_zero=tuple(places.OUTPUT)),)
ATTENTION = places.ATTENTION | places.HEAD_NORMS
QWEN3 = Family("qwen3", ATTENTION | places.MLP, biases=BIASES)
QWEN3_MOE = Family("qwen3_moe", ATTENTION | places.experts("mlp."), _with_experts, biases=BIASES)
