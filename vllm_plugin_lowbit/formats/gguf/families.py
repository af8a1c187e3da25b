"""The model families: what llama.cpp calls their tensors, and what it did to them."""

from vllm_plugin_lowbit.formats.gguf import gemma4, gpt_oss, qwen35
from vllm_plugin_lowbit.formats.gguf.places import (
    ATTENTION,
    DOWN,
    GEMMA_NORMS,
    HEAD_NORMS,
    MLP,
    NORMS,
    OUTPUT,
    Config,
    Family,
    Place,
    experts,
)
from vllm_plugin_lowbit.formats.gguf.settings import Settings

PHI_FUSED = {
    "attn_qkv": Place(
        "self_attn.qkv_proj", lambda s: ((s.heads + 2 * s.kv_heads) * s.head_size, s.hidden)
    ),
    "ffn_up": Place("mlp.gate_up_proj", lambda s: (2 * s.inner, s.hidden)),
}


def _window(s: Settings, common: Config) -> Config:
    return {"sliding_window": s.window if 0 < s.window < s.context else None}


def _mixtral(s: Settings, common: Config) -> Config:
    return _window(s, common) | {
        "num_local_experts": s.experts,
        "num_experts_per_tok": s.chosen_experts,
    }


def _qwen3_moe(s: Settings, common: Config) -> Config:
    return {
        "num_experts": s.experts,
        "num_experts_per_tok": s.chosen_experts,
        "moe_intermediate_size": s.expert_inner or s.inner,
        "norm_topk_prob": True,
    }


def _gemma3(s: Settings, common: Config) -> Config:
    pattern = s.window_pattern
    if isinstance(pattern, int):
        pattern = [(layer + 1) % pattern != 0 for layer in range(s.layers)]
    is_27b = s.layers == 62  # The file does not say, so llama.cpp goes by this too.
    return {
        "query_pre_attn_scalar": s.hidden // s.heads if is_27b else s.head_size,
        "sliding_window": s.window or s.context,
        "layer_types": [
            "sliding_attention" if slides and s.window else "full_attention" for slides in pattern
        ],
        "final_logit_softcapping": s.soft_cap or None,
        "rope_parameters": {
            "full_attention": common["rope_parameters"],
            "sliding_attention": {"rope_type": "default", "rope_theta": s.window_rope_base},
        },
    }


def _gemma3_from_ollama(keys: Config) -> Config:
    """Ollama names the RoPE bases otherwise, and leaves out the epsilon and the scaling."""
    implied: Config = {"attention.layer_norm_rms_epsilon": 1e-6}
    if "rope.freq_base" not in keys:
        implied["rope.freq_base"] = keys.get("rope.global.freq_base", 1e6)
        implied["rope.freq_base_swa"] = keys.get("rope.local.freq_base", 1e4)
        implied["rope.scaling.factor"] = 8 if keys.get("context_length") == 131072 else 1
    return implied


def _phi3(s: Settings, common: Config) -> Config:
    return _window(s, common) | {
        "original_max_position_embeddings": s.original_context or s.context
    }


# By `general.architecture`, and whether there are experts. Most Mistrals are stored as `llama`.
FAMILIES = {
    ("llama", False): Family("llama", "LlamaForCausalLM", ATTENTION | MLP, pairs_rotated_rows=True),
    ("llama", True): Family(
        "mixtral",
        "MixtralForCausalLM",
        ATTENTION | experts("block_sparse_moe.", "w1", "w3", "w2"),
        _mixtral,
        True,
    ),
    ("mistral3", False): Family("mistral", "MistralForCausalLM", ATTENTION | MLP, _window, True),
    ("qwen2", False): Family("qwen2", "Qwen2ForCausalLM", ATTENTION | MLP),
    ("qwen3", False): Family("qwen3", "Qwen3ForCausalLM", ATTENTION | HEAD_NORMS | MLP),
    ("qwen3moe", True): Family(
        "qwen3_moe",
        "Qwen3MoeForCausalLM",
        ATTENTION | HEAD_NORMS | experts("mlp.", "gate_proj", "up_proj", "down_proj"),
        _qwen3_moe,
    ),
    ("qwen35", False): qwen35.DENSE,
    ("qwen35moe", True): qwen35.WITH_EXPERTS,
    ("gemma4", False): gemma4.FAMILY,
    ("gemma4", True): gemma4.FAMILY,
    ("gpt-oss", True): gpt_oss.FAMILY,
    ("gemma3", False): Family(
        "gemma3_text",
        "Gemma3ForCausalLM",
        ATTENTION | HEAD_NORMS | MLP | GEMMA_NORMS,
        _gemma3,
        norm_offset=1.0,
        implied_keys=_gemma3_from_ollama,
    ),
    ("phi3", False): Family("phi3", "Phi3ForCausalLM", NORMS | OUTPUT | DOWN | PHI_FUSED, _phi3),
}
