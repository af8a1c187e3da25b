"""Settings for tiny models of each family."""

from tests.support.models import AWQ, COMPRESSED, DEEPSEEK, GPTQ

LINEAR_ATTENTION = {
    "num_hidden_layers": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
# A state this small shares its pages with attention blocks of a few dozen tokens.
SMALL_STATE = LINEAR_ATTENTION | {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
WIDE_EXPERTS = EXPERTS | {"moe_intermediate_size": 384}
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 64}
GEMMA_4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 11,
    "global_head_dim": 64,
    "final_logit_softcapping": 5.0,
    "vocab_size_per_layer_input": 200,
    "hidden_size_per_layer_input": 0,
}
# As the small models are built, and as the large ones are.
GEMMA_4_SHARING = GEMMA_4 | {
    "hidden_size_per_layer_input": 32,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
GEMMA_4_EXPERTS = GEMMA_4 | {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 64,
}
GPT_OSS = {
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "sliding_window": 11,
    "max_position_embeddings": 131072,
}
RECENT = {
    "qwen3.5": ("qwen3_5_text", LINEAR_ATTENTION),
    "qwen3.5-moe": ("qwen3_5_moe_text", LINEAR_ATTENTION | SHARED_EXPERT),
    "gemma4": ("gemma4_text", GEMMA_4_SHARING),
    "gemma4-moe": ("gemma4_text", GEMMA_4_EXPERTS),
    "gpt-oss": ("gpt_oss", GPT_OSS),
}
ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GLM = ROUTED | {"attention_bias": True, "use_qk_norm": True, "routed_scaling_factor": 2.5}
MINIMAX = {"num_local_experts": 4, "num_experts_per_tok": 2, "rotary_dim": 16}
MINIMAX |= {"scoring_func": "sigmoid", "use_routing_bias": True}


def latent(weight):
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "beta_fast": 32.0}
    yarn |= {"original_max_position_embeddings": 16, "mscale": weight, "mscale_all_dim": weight}
    sizes = {"q_lora_rank": 32, "kv_lora_rank": 32, "num_key_value_heads": 2}
    return DEEPSEEK | ROUTED | sizes | {"rope_parameters": yarn}


# With many heads, no two keys get a score of exactly 0, which transformers would order as it likes.
SPARSE = DEEPSEEK | {"index_topk": 16, "index_n_heads": 32, "index_head_dim": 32}
NEXT = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
NEXT |= {"rope_parameters": None, "moe_intermediate_size": 32}
SOFTMAX = {"scoring_func": "softmax", "topk_method": "greedy", "n_group": 1, "topk_group": 1}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 4.0}
# The tests have a file of each from llama.cpp's converter, as they do of the recent ones.
CONVERTED = {
    "deepseek-v3": ("deepseek_v3", latent(1.0)),
    "deepseek-v2": ("deepseek_v2", latent(0.707) | SOFTMAX | {"routed_scaling_factor": 1.5}),
    "glm4-moe": ("glm4_moe", GLM),
    "minimax-m2": ("minimax_m2", MINIMAX),
    "qwen3-next": (
        "qwen3_next",
        LINEAR_ATTENTION | SHARED_EXPERT | NEXT,
    ),
    "granite": ("granite", GRANITE | {"attention_multiplier": 0.1, "head_dim": None}),
    "gemma2": (
        "gemma2",
        {"sliding_window": 7, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 32},
    ),
    "qwen2-vl": ("qwen2", {"head_dim": None}),
    "qwen3-vl": ("qwen3", {}),
}
LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "head_dim": None}
GRANITE_HYBRID = GRANITE | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": None,
    "attention_multiplier": 0.1,
    "mamba_n_heads": 8,
    "mamba_d_state": 16,
    "num_local_experts": 0,
    "shared_intermediate_size": 64,
}
NEMOTRON_H = {
    "num_hidden_layers": None,
    "hybrid_override_pattern": "M-*M",
    "mamba_num_heads": 8,
    "mamba_head_dim": 48,
    "ssm_state_size": 16,
    "n_groups": 2,
}
NEMOTRON_EXPERTS = ROUTED | {"hybrid_override_pattern": "ME*M", "routed_scaling_factor": 2.5}
HYBRIDS = {
    "lfm2": ("lfm2", LFM2),
    "lfm2-moe": ("lfm2_moe", LFM2 | EXPERTS | {"num_dense_layers": 1}),
    "granite-hybrid": ("granitemoehybrid", GRANITE_HYBRID),
    "granite-hybrid-moe": ("granitemoehybrid", GRANITE_HYBRID | {"num_local_experts": 4}),
    "nemotron-h": ("nemotron_h", NEMOTRON_H),
    "nemotron-h-moe": (
        "nemotron_h",
        NEMOTRON_H | NEMOTRON_EXPERTS | {"moe_shared_expert_intermediate_size": 64},
    ),
}
NO_GROUPS = {"num_key_value_heads": None, "head_dim": None, "intermediate_size": None}
OLDER = {
    "mistral, sliding window": ("mistral", AWQ, {"sliding_window": 7}),
    "qwen3, tied": ("qwen3", GPTQ, {"tie_word_embeddings": True}),
    "gemma2, soft cap": (
        "gemma2",
        COMPRESSED,
        {"sliding_window": 7, "attn_logit_softcapping": 1.0},
    ),
    "gemma3": (
        "gemma3_text",
        AWQ,
        {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "phi3, fused in the file": ("phi3", GPTQ, {}),
    "gpt_neox, interleaved heads": ("gpt_neox", AWQ, NO_GROUPS | {"intermediate_size": 192}),
    "falcon, heads reordered on load": (
        "falcon",
        AWQ,
        NO_GROUPS | {"new_decoder_architecture": True, "num_kv_heads": 2},
    ),
    "bloom, alibi": ("bloom", None, NO_GROUPS),
    "opt": ("opt", COMPRESSED, NO_GROUPS | {"ffn_dim": 192}),
    "gpt2, transposed": ("gpt2", None, NO_GROUPS),
    "cohere": ("cohere", AWQ, {}),
}
