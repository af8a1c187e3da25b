"""Settings for a tiny model of each family that the tests write as GGUF themselves."""


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, **parameters}}


LLAMA_3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
PHI_FACTORS = {
    "long_factor": [9.0] * 12,
    "short_factor": [1 + i / 4 for i in range(12)],
    "partial_rotary_factor": 0.75,
}
GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
MINISTRAL_3 = {
    "factor": 32.0,
    "original_max_position_embeddings": 8,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.5,
}
SOME_BIASES = ("o_proj.bias", "k_proj.bias", "gate_proj.bias", "0.mlp.down_proj.bias")
EXPERTS = {
    "num_experts": 12,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "norm_topk_prob": True,
}
FAMILIES = {
    "llama 3": (
        "llama",
        rope("llama3", **LLAMA_3, rope_theta=5e5, original_max_position_embeddings=8192),
    ),
    "llama, other factors": (
        "llama",
        rope("llama3", **LLAMA_3, original_max_position_embeddings=16),
    ),
    "llama, biases, tied": ("llama", {"attention_bias": True, "tie_word_embeddings": True}),
    "llama, some biases": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "without": SOME_BIASES},
    ),
    "qwen3, biases": ("qwen3", {"attention_bias": True}),
    "ministral 3": ("ministral3", rope("yarn", **MINISTRAL_3)),
    "mistral": ("mistral", {"sliding_window": None}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen2, yarn": ("qwen2", rope("yarn", factor=4.0, original_max_position_embeddings=64)),
    "qwen3": ("qwen3", {"head_dim": 64}),
    "qwen3-moe": ("qwen3_moe", EXPERTS),
    "gemma3": (
        "gemma3_text",
        {
            "num_hidden_layers": 6,
            "sliding_window": 7,
            "query_pre_attn_scalar": 32,
            "rope_parameters": GEMMA_ROPE,
        },
    ),
    "phi3, sliding window": ("phi3", {"sliding_window": 7}),
    "phi3, long rope": (
        "phi3",
        rope("longrope", **PHI_FACTORS) | {"original_max_position_embeddings": 128},
    ),
}
