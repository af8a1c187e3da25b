"""The families with ordinary attention whose configs need a few keys of their own."""

from typing import Any, Literal

import torch
from pydantic import Field

from vllm_plugin_lowbit.checkpoint.gguf.model_config import ATTENTION, MLP
from vllm_plugin_lowbit.checkpoint.gguf.places import NUMBERED, PAIRED, Config, Family
from vllm_plugin_lowbit.checkpoint.gguf.settings import Settings

EVERY_FOURTH = {"attention.sliding_window_pattern": 4}  # That layer sees past the window.
UNNORMALIZED = {"expert_weights_norm": False}
LIKE_MIXTRAL = {".mlp.": ".block_sparse_moe.", **NUMBERED}
EXPERTS_OF_MAVERICK, LAYERS_OF_EXAONE_32B = 128, 64


def one_window(s: Settings, common: Config) -> Config:
    return {"sliding_window": s.sliding_window}


def some_windows(s: Settings, common: Config) -> Config:
    return {"sliding_window": s.window or None, "layer_types": s.layer_types}


def _mistral(s: Settings, common: Config) -> Config:
    if s.has(*ATTENTION, *MLP, ending="bias"):  # transformers' Mistral can have none.
        return {"model_type": "llama"}
    if not s.temperature:
        return one_window(s, common)
    temperature = {
        "llama_4_scaling_beta": s.temperature,
        "original_max_position_embeddings": s.original_context or s.context,
    }
    rope = common["rope_parameters"] | temperature
    return one_window(s, common) | {"model_type": "ministral3", "rope_parameters": rope}


MISTRAL = Family("mistral", _mistral, rows=PAIRED)
MIXTRAL = Family("mixtral", one_window, renames=LIKE_MIXTRAL, rows=PAIRED)


def _phi_3(s: Settings, common: Config) -> Config:
    original = s.original_context or s.context
    return one_window(s, common) | {"original_max_position_embeddings": original}


PHI_3 = Family("phi3", _phi_3, rotates_part=True)


def unscaled_windows(s: Settings, common: Config) -> Config:
    """The layers that have a window do not scale their RoPE."""
    base = s.window_rope_base if "window_rope_base" in s.model_fields_set else s.rope_base
    rope = {
        "full_attention": common["rope_parameters"],
        "sliding_attention": {"rope_type": "default", "rope_theta": base},
    }
    return some_windows(s, common) | {"rope_parameters": rope}


def _olmo_2(s: Settings, common: Config) -> Config:
    return unscaled_windows(s, common) | {"model_type": "olmo3"} if s.window else {}


OLMO_2 = Family("olmo2", _olmo_2, EVERY_FOURTH)
MELLUM = Family("mellum", unscaled_windows, EVERY_FOURTH, named_as="qwen3moe")


def _parallel(s: Settings, common: Config) -> Config:
    return {"use_parallel_residual": s.is_parallel}


def _by_key_head(config: Any, rows: int) -> torch.Tensor:
    """The file has all the queries first, then the keys, and then the values."""
    size = config.hidden_size // config.num_attention_heads
    keys = (rows - config.hidden_size) // 2
    runs = torch.arange(rows).split([config.hidden_size, keys, keys])
    return torch.cat([run.view(keys // size, -1) for run in runs], dim=1).flatten()


def _falcon(s: Settings, common: Config) -> Config:
    return {
        "ffn_hidden_size": s.inner,
        "num_kv_heads": s.kv_heads,
        "new_decoder_architecture": s.kv_heads > 1 or s.has("attn_norm_2"),
        "num_ln_in_parallel_attn": 2 if s.has("attn_norm_2") else 1,
    }


def _starcoder(s: Settings, common: Config) -> Config:
    return {"n_inner": s.inner, "multi_query": s.kv_heads == 1, "rope_parameters": None}


def _stable_lm(s: Settings, common: Config) -> Config:
    """The converter says that it is parallel if the original says nothing."""
    return {"use_parallel_residual": s.is_parallel and not s.has("ffn_norm")}


NEOX = Family("gpt_neox", _parallel, rotates_part=True, rows={"attn_qkv": _by_key_head})
FALCON = Family("falcon", _falcon, rows={"attn_qkv": _by_key_head})
STARCODER = Family("gpt_bigcode", _starcoder)
STABLE_LM = Family("stablelm", _stable_lm, rotates_part=True)


def _exaone_4(s: Settings, common: Config) -> Config:
    if s.layers == LAYERS_OF_EXAONE_32B:  # llama.cpp gives it a window if the file has none.
        s.window = s.window or 4096
    return some_windows(s, common)


EXAONE_4 = Family("exaone4", _exaone_4, EVERY_FOURTH)


def _llama_4(s: Settings, common: Config) -> Config:
    """As in llama.cpp, chunks are 8,192 tokens unless the file says that there are none."""
    has_chunks = s.window != 0
    if not has_chunks and "rope_pattern" not in s.model_fields_set:
        s.rope_pattern = [True] * s.layers
    return {
        "intermediate_size": s.expert_inner,
        "intermediate_size_mlp": s.inner,
        "attention_chunk_size": s.window if has_chunks else None,
        "use_qk_norm": s.experts != EXPERTS_OF_MAVERICK,  # It has no weights to tell by.
    }


LLAMA_4 = Family("llama4_text", _llama_4, {"attention.sliding_window": 8192})


class Glm4Settings(Settings):
    def obstacle(self) -> str | None:
        if any(self.rope_sections):
            return "is the text of a GLM for images, whose rows llama.cpp's converter reorders"
        return None


GLM_4 = Family("glm4", settings=Glm4Settings, rotates_part=True)


class SigmoidSettings(Settings):
    gating: Literal[2] = Field(2, alias="expert_gating_func")


def sigmoid(s: SigmoidSettings, common: Config) -> Config:
    return {"scoring_func": {2: "sigmoid"}[s.gating]}


def _minimax(s: SigmoidSettings, common: Config) -> Config:
    return sigmoid(s, common) | {
        "intermediate_size": s.expert_inner or s.inner,
        "rotary_dim": s.rotated or s.head_size,
        "use_routing_bias": True,
    }


GLM_4_MOE = Family("glm4_moe", sigmoid, UNNORMALIZED, SigmoidSettings, rotates_part=True)
MINIMAX = Family(
    "minimax_m2", _minimax, settings=SigmoidSettings, rotates_part=True, renames=LIKE_MIXTRAL
)


def _dots(s: SigmoidSettings, common: Config) -> Config:
    return sigmoid(s, common) | {"sliding_window": None}


def _exaone_with_experts(s: SigmoidSettings, common: Config) -> Config:
    return sigmoid(s, common) | some_windows(s, common)


DOTS = Family("dots1", _dots, UNNORMALIZED, SigmoidSettings)
EXAONE_MOE = Family(
    "exaone_moe",
    _exaone_with_experts,
    EVERY_FOURTH | UNNORMALIZED,
    SigmoidSettings,
    renames={"gate.e_score": "e_score"},
)


def _ernie_with_experts(s: Settings, common: Config) -> Config:
    """Early files do not count the shared experts, and all misstate their width."""
    shared = s.shapes.get(f"blk.{s.layers - 1}.ffn_up_shexp.weight", (0,))[0]
    return {"moe_num_shared_experts": s.shared_experts or shared // (s.expert_inner or s.inner)}


ERNIE_MOE = Family("ernie4_5_moe", _ernie_with_experts, renames={"gate.moe_statics": "moe_statics"})


class GraniteSettings(Settings):
    # In this family false means no RoPE at all, which its config cannot say.
    rotates: Literal[True] = Field(True, alias="rope.scaling.finetuned")


GRANITE = Family("granite", settings=GraniteSettings, rows=PAIRED)
GRANITE_MOE = GRANITE._replace(
    model_type="granitemoe",
    config=lambda s, common: {"model_type": "granitemoeshared"} if s.shared_inner else {},
    renames={"router": "router.layer"},
    parts={"shared_mlp.input_linear": ("ffn_gate_shexp", "ffn_up_shexp")},
)
