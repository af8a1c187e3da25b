"""The model families: what llama.cpp calls their tensors, and what it did to them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from vllm_plugin_lowbit.formats.gguf.settings import Settings

Config = dict[str, Any]
Shape = Callable[[Settings], tuple[int, ...]]


class Place(NamedTuple):
    """transformers' name for one of a layer's tensors, and the shape of its weight."""

    name: str  # With {} for the number of an expert.
    shape: Shape
    may_have_bias: bool = False


def _norm(name: str) -> Place:
    return Place(name, lambda s: (s.hidden,))


def _experts(parent: str, gate: str, up: str, down: str) -> dict[str, Place]:
    def inwards(s: Settings) -> tuple[int, ...]:
        return s.experts, s.expert_inner or s.inner, s.hidden

    return {
        "ffn_gate_inp": Place(f"{parent}.gate", lambda s: (s.experts, s.hidden)),
        "ffn_gate_exps": Place(f"{parent}.experts.{{}}.{gate}", inwards),
        "ffn_up_exps": Place(f"{parent}.experts.{{}}.{up}", inwards),
        "ffn_down_exps": Place(
            f"{parent}.experts.{{}}.{down}", lambda s: (s.experts, s.hidden, inwards(s)[1])
        ),
    }


NORMS = {"attn_norm": _norm("input_layernorm"), "ffn_norm": _norm("post_attention_layernorm")}
OUTPUT = {
    "attn_output": Place("self_attn.o_proj", lambda s: (s.hidden, s.heads * s.head_size), True)
}
ATTENTION = (
    NORMS
    | OUTPUT
    | {
        "attn_q": Place("self_attn.q_proj", lambda s: (s.heads * s.head_size, s.hidden), True),
        "attn_k": Place("self_attn.k_proj", lambda s: (s.kv_heads * s.head_size, s.hidden), True),
        "attn_v": Place("self_attn.v_proj", lambda s: (s.kv_heads * s.head_size, s.hidden), True),
    }
)
HEAD_NORMS = {
    "attn_q_norm": Place("self_attn.q_norm", lambda s: (s.head_size,)),
    "attn_k_norm": Place("self_attn.k_norm", lambda s: (s.head_size,)),
}
DOWN = {"ffn_down": Place("mlp.down_proj", lambda s: (s.hidden, s.inner))}
MLP = DOWN | {
    "ffn_gate": Place("mlp.gate_proj", lambda s: (s.inner, s.hidden)),
    "ffn_up": Place("mlp.up_proj", lambda s: (s.inner, s.hidden)),
}
GEMMA_NORMS = {
    "post_attention_norm": _norm("post_attention_layernorm"),
    "ffn_norm": _norm("pre_feedforward_layernorm"),
    "post_ffw_norm": _norm("post_feedforward_layernorm"),
}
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


class Family(NamedTuple):
    model_type: str
    architecture: str
    layer: Mapping[str, Place]
    config: Callable[[Settings, Config], Config] = lambda settings, common: {}
    pairs_rotated_rows: bool = False  # q and k are reordered for a RoPE on neighbours.
    norm_offset: float = 0.0  # What was added to every norm's weight.
    implied_keys: Callable[[Config], Config] = lambda keys: {}


# By `general.architecture`, and whether there are experts. Most Mistrals are stored as `llama`.
FAMILIES = {
    ("llama", False): Family("llama", "LlamaForCausalLM", ATTENTION | MLP, pairs_rotated_rows=True),
    ("llama", True): Family(
        "mixtral",
        "MixtralForCausalLM",
        ATTENTION | _experts("block_sparse_moe", "w1", "w3", "w2"),
        _mixtral,
        True,
    ),
    ("mistral3", False): Family("mistral", "MistralForCausalLM", ATTENTION | MLP, _window, True),
    ("qwen2", False): Family("qwen2", "Qwen2ForCausalLM", ATTENTION | MLP),
    ("qwen3", False): Family("qwen3", "Qwen3ForCausalLM", ATTENTION | HEAD_NORMS | MLP),
    ("qwen3moe", True): Family(
        "qwen3_moe",
        "Qwen3MoeForCausalLM",
        ATTENTION | HEAD_NORMS | _experts("mlp", "gate_proj", "up_proj", "down_proj"),
        _qwen3_moe,
    ),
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
