"""A tiny model of each of many families, as llama.cpp's converter and quantizer wrote it.

They share most of their blocks, so that one small archive holds them all.
"""

import tarfile

from safetensors.torch import load_file

from tests.support.families import (
    GRANITE,
    GRANITE_HYBRID,
    LFM2,
    NEMOTRON_EXPERTS,
    NEMOTRON_H,
    ROUTED,
    SPARSE,
    latent,
)
from tests.support.gguf_families import LLAMA_3, rope
from tests.support.references import CHECKPOINTS

ARCHIVE = CHECKPOINTS / "gguf-families.tar.xz"
SMALLEST = {"hidden_size": 64, "intermediate_size": 32, "vocab_size": 16}
SMALLEST |= {"num_attention_heads": 2, "num_key_value_heads": 1}
FOUR = {"num_hidden_layers": 4}
WINDOWED = FOUR | {"sliding_window": 7}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
SMALL_EXPERTS = EXPERTS | {"moe_intermediate_size": 32}
SIGMOID = {"scoring_func": "sigmoid", "routed_scaling_factor": 2.5, "norm_topk_prob": True}
SCALES = GRANITE | {"attention_multiplier": 0.1, "head_dim": None}
YARN = rope("yarn", factor=4.0, original_max_position_embeddings=64)
OLMO_3_ROPE = {
    "full_attention": YARN["rope_parameters"],
    "sliding_attention": rope("default")["rope_parameters"],
}
MELLUM = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
MELLUM |= {"rope_parameters": OLMO_3_ROPE}
FUSED = {"num_key_value_heads": None, "head_dim": None}
FALCON_40B = {"new_decoder_architecture": True, "num_attention_heads": 4, "num_kv_heads": 2}
FALCON_40B |= {"hidden_size": 128}
HALF = rope("default", rope_theta=1e4, partial_rotary_factor=0.5)
INDEXED = SPARSE | latent(1.0) | ROUTED | {"index_n_heads": 32}
SHARING = {"num_hidden_layers": 3, "index_topk_pattern": "FSF", "rope_parameters": None}
LLAMA_4 = FOUR | {"num_local_experts": 4, "intermediate_size_mlp": 64}
LLAMA_4 |= rope("llama3", **LLAMA_3, original_max_position_embeddings=8192)
ERNIE = {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 32, "head_dim": None}
MODERN = FOUR | {"local_attention": 12, "num_key_value_heads": None, "head_dim": None}
MAMBA = GRANITE_HYBRID | {"mamba_n_groups": 2}
NEMOTRON = NEMOTRON_H | {"mamba_head_dim": 16, "moe_shared_expert_intermediate_size": 64}
# By transformers' model type, and after a dot what sets a second one apart.
ARCHIVED = {
    "arcee": YARN,
    # vLLM widens this window by one token on purpose, so no position lies past it.
    "cohere2": FOUR | {"sliding_window": 24, "rotary_pct": 1.0, "logit_scale": 0.25},
    "cohere": {"use_qk_norm": True, "logit_scale": 0.25, "num_key_value_heads": 2},
    "deepseek_v32": INDEXED,
    "dots1": SIGMOID | ROUTED | {"first_k_dense_replace": 1, "n_shared_experts": 1},
    "ernie4_5": {"use_bias": True},
    "ernie4_5_moe": ERNIE,
    "exaone4": WINDOWED,
    "exaone_moe": SIGMOID | WINDOWED | SMALL_EXPERTS,
    "falcon": FUSED,
    "falcon.groups": FUSED | FALCON_40B,
    "gemma": {},
    "glm4": {},
    "glm_moe_dsa": INDEXED | SHARING,
    "gpt_bigcode": FUSED,
    "gpt_neox": HALF | FUSED,
    "granitemoe": SCALES | LOCAL_EXPERTS,
    "granitemoehybrid": MAMBA | {"intermediate_size": 64},
    "granitemoehybrid.experts": MAMBA | LOCAL_EXPERTS,
    "granitemoeshared": SCALES | LOCAL_EXPERTS | {"shared_intermediate_size": 64},
    "hunyuan_v1_dense": {},
    "hunyuan_v1_moe": {"num_experts": 4, "moe_topk": 2},
    "jais2": {},
    "lfm2": LFM2 | {"block_multiple_of": 32, "intermediate_size": 96},
    "lfm2_moe": LFM2 | SMALL_EXPERTS | {"num_dense_layers": 1},
    "llama4_text": LLAMA_4 | {"interleave_moe_layer_step": 2},
    "mellum": SMALL_EXPERTS | MELLUM,
    "modernbert": MODERN,
    "modernbert.scores": MODERN | {"num_labels": 3, "classifier_pooling": "mean"},
    "nemotron": HALF,
    "nemotron_h": NEMOTRON,
    "nemotron_h.experts": NEMOTRON | NEMOTRON_EXPERTS,
    "nemotron_h.latent": NEMOTRON | NEMOTRON_EXPERTS | {"moe_latent_size": 32},
    "olmo": {"clip_qkv": 1.5},
    "olmo2": {},
    "olmo3": WINDOWED | {"rope_parameters": OLMO_3_ROPE},
    "olmoe": EXPERTS,
    "phi": HALF | {"intermediate_size": 256, "num_key_value_heads": 2},
    "qwen2_moe": SMALL_EXPERTS | {"shared_expert_intermediate_size": 64},
    "seed_oss": {},
    "smollm3": FOUR,
    "stablelm": HALF | {"use_qkv_bias": True},
    "starcoder2": {},
}


def unpack(folder, source=ARCHIVE):
    with tarfile.open(source) as archive:
        archive.extractall(folder, filter="data")
    return folder


def archived(folder, family):
    """Its file, and the `input_ids` and `logits` of transformers. An encoder's are its states."""
    return folder / f"{family}.gguf", load_file(folder / f"{family}.safetensors")
