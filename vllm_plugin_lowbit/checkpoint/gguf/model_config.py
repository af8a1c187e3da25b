"""transformers' config for a file. A key is filled in wherever the family's config declares it."""

from collections.abc import Callable
from typing import Any

import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from vllm_plugin_lowbit.checkpoint.gguf.places import HEAD, Config, Family
from vllm_plugin_lowbit.checkpoint.gguf.settings import Settings

QKV = ("attn_q", "attn_k", "attn_v", "attn_qkv")
ATTENTION, MLP = (*QKV, "attn_output"), ("ffn_gate", "ffn_up", "ffn_down")
# Each is on if the file has a bias for any of these parts. The others then get zeros.
BIAS_SWITCHES = {
    "attention_bias": ATTENTION,
    "attention_out_bias": ("attn_output",),
    "use_qkv_bias": QKV,
    "mlp_bias": MLP,
    "use_bias": (*ATTENTION, *MLP),
}
# Keys that mean the same in every family that has them, with all their spellings.
SHARED_KEYS: dict[str, Callable[[Settings], object]] = {
    "rms_norm_eps layer_norm_eps layer_norm_epsilon norm_eps norm_epsilon": lambda s: s.epsilon,
    "num_experts num_local_experts n_routed_experts moe_num_experts": lambda s: s.experts,
    "num_experts_per_tok moe_k moe_topk": lambda s: s.chosen_experts,
    "moe_intermediate_size": lambda s: s.expert_inner or s.inner,
    "shared_expert_intermediate_size shared_intermediate_size": lambda s: s.shared_inner,
    "n_shared_experts num_shared_experts": lambda s: s.shared_experts,
    "first_k_dense_replace num_dense_layers moe_layer_start_index": lambda s: s.dense_layers,
    "interleave_moe_layer_step moe_layer_interval": lambda s: s.expert_interval,
    "n_group": lambda s: s.groups or 1,
    "topk_group": lambda s: s.chosen_groups or 1,
    "routed_scaling_factor": lambda s: float(s.routing_scale or 1),
    "norm_topk_prob": lambda s: s.normalizes_routing,
    "use_qk_norm": lambda s: s.has("attn_q_norm"),
    "clip_qkv": lambda s: s.clamp or None,
    "no_rope_layers": lambda s: [int(rotates) for rotates in s.rotating_layers],
    "attention_multiplier": lambda s: s.attention_scale or s.head_size**-0.5,
    "embedding_multiplier": lambda s: s.embedding_scale or 1.0,
    "residual_multiplier": lambda s: s.residual_scale or 1.0,
    "logits_scaling logit_scale": lambda s: s.logit_scale or 1.0,
}


def config_class(model_type: str) -> Any:
    """transformers' own. `AutoConfig` may give one that vLLM has registered."""
    return getattr(transformers, CONFIG_MAPPING_NAMES[model_type])


def model_config(family: Family, settings: Settings, rope: Config) -> Config:
    common = {
        "model_type": family.model_type,
        "dtype": "bfloat16",
        "vocab_size": settings.vocabulary,
        "hidden_size": settings.hidden,
        "intermediate_size": settings.inner or settings.expert_inner,
        "num_hidden_layers": settings.layers,
        "num_attention_heads": settings.heads,
        "num_key_value_heads": settings.kv_heads,
        "head_dim": settings.head_size,
        "max_position_embeddings": settings.context,
        "rope_parameters": rope,
        "tie_word_embeddings": HEAD not in settings.shapes,
        "pad_token_id": None,
    }
    own = family.config(settings, common)
    model_type = own.get("model_type", family.model_type)
    kind = config_class(model_type)
    declared = set(dir(kind)) - own.keys()
    if isinstance(getattr(kind, "head_dim", None), property):  # It follows from the others.
        del common["head_dim"]
    for spellings, value in SHARED_KEYS.items():
        common |= {key: value(settings) for key in spellings.split() if key in declared}
    for key, parts in BIAS_SWITCHES.items():
        if key in declared:
            common[key] = settings.has(*parts, ending="bias")
    return {"architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)]} | common | own
