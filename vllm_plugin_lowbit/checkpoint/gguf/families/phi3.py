"""Phi-3 in GGUF, whose fused matrices stay fused, as in transformers."""

from vllm_plugin_lowbit.checkpoint.gguf.places import DOWN, NORMS, OUTPUT, Config, Family, Place
from vllm_plugin_lowbit.checkpoint.gguf.settings import Settings

FUSED = {
    "attn_qkv": Place(
        "self_attn.qkv_proj", lambda s: ((s.heads + 2 * s.kv_heads) * s.head_size, s.hidden)
    ),
    "ffn_up": Place("mlp.gate_up_proj", lambda s: (2 * s.inner, s.hidden)),
}


def _config(s: Settings, common: Config) -> Config:
    return {
        "sliding_window": s.sliding_window,
        "original_max_position_embeddings": s.original_context or s.context,
    }


LAYER = NORMS | OUTPUT | DOWN | FUSED
FAMILY = Family("phi3", LAYER, _config, rotates_part=True)
