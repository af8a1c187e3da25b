"""The model families: what llama.cpp calls their tensors, and what it did to them."""

from vllm_plugin_lowbit.checkpoint.gguf.families import gemma3, gemma4, gpt_oss, qwen35
from vllm_plugin_lowbit.checkpoint.gguf.places import (
    ATTENTION,
    ATTENTION_BIASES,
    DOWN,
    HEAD_NORMS,
    MLP,
    NORMS,
    OUTPUT,
    QKV,
    Biases,
    Config,
    Family,
    Place,
    experts,
)
from vllm_plugin_lowbit.checkpoint.gguf.settings import Settings

PHI_FUSED = {
    "attn_qkv": Place(
        "self_attn.qkv_proj", lambda s: ((s.heads + 2 * s.kv_heads) * s.head_size, s.hidden)
    ),
    "ffn_up": Place("mlp.gate_up_proj", lambda s: (2 * s.inner, s.hidden)),
}
LLAMA = Family(
    "llama",
    "LlamaForCausalLM",
    ATTENTION | MLP,
    pairs_rotated_rows=True,
    biases=(*ATTENTION_BIASES, Biases("mlp_bias", tuple(MLP))),
)
QWEN3_BIASES = (ATTENTION_BIASES[0]._replace(only_zero=tuple(OUTPUT)),)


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
        "norm_topk_prob": s.normalizes_routing,
    }


def _mistral3(s: Settings, common: Config) -> Config:
    if common["attention_bias"] or common["mlp_bias"]:  # transformers' Mistral can have none.
        return {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    if not s.temperature:
        return _window(s, common)
    temperature = {
        "llama_4_scaling_beta": s.temperature,
        "original_max_position_embeddings": s.original_context or s.context,
    }
    return _window(s, common) | {
        "model_type": "ministral3",
        "architectures": ["Ministral3ForCausalLM"],
        "rope_parameters": common["rope_parameters"] | temperature,
    }


def _phi3(s: Settings, common: Config) -> Config:
    return _window(s, common) | {
        "original_max_position_embeddings": s.original_context or s.context
    }


# By `general.architecture`, and whether there are experts. Most Mistrals are stored as `llama`.
FAMILIES = {
    ("llama", False): LLAMA,
    ("llama", True): Family(
        "mixtral",
        "MixtralForCausalLM",
        ATTENTION | experts("block_sparse_moe.", "w1", "w3", "w2"),
        _mixtral,
        True,
    ),
    ("mistral3", False): LLAMA._replace(
        model_type="mistral", architecture="MistralForCausalLM", config=_mistral3
    ),
    ("qwen2", False): Family(
        "qwen2", "Qwen2ForCausalLM", ATTENTION | MLP, biases=(Biases(None, QKV),)
    ),
    ("qwen3", False): Family(
        "qwen3", "Qwen3ForCausalLM", ATTENTION | HEAD_NORMS | MLP, biases=QWEN3_BIASES
    ),
    ("qwen3moe", True): Family(
        "qwen3_moe",
        "Qwen3MoeForCausalLM",
        ATTENTION | HEAD_NORMS | experts("mlp.", "gate_proj", "up_proj", "down_proj"),
        _qwen3_moe,
        biases=QWEN3_BIASES,
    ),
    ("qwen35", False): qwen35.DENSE,
    ("qwen35moe", True): qwen35.WITH_EXPERTS,
    ("gemma4", False): gemma4.FAMILY,
    ("gemma4", True): gemma4.FAMILY,
    ("gpt-oss", True): gpt_oss.FAMILY,
    ("gemma3", False): gemma3.FAMILY,
    ("phi3", False): Family(
        "phi3", "Phi3ForCausalLM", NORMS | OUTPUT | DOWN | PHI_FUSED, _phi3, rotates_part=True
    ),
}
