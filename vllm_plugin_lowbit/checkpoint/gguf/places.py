"""How a family says where GGUF's tensors belong, and the layers that most families share."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from vllm_plugin_lowbit.checkpoint.gguf.settings import Settings

Config = dict[str, Any]
Shape = Callable[[Settings], tuple[int, ...]]
Order = Callable[[Settings], torch.Tensor]  # Where the file has each of the model's.
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


class Place(NamedTuple):
    """transformers' name for one of a layer's tensors, and the shape of its weight."""

    name: str  # With {} for the number of an expert.
    shape: Shape
    rows: Order | None = None
    columns: Order | None = None
    restore: Callable[[torch.Tensor], torch.Tensor] | None = None  # For a few values, in fp32.
    is_needed: bool = True  # If not, it may be there or not, and is never read.
    endings: tuple[str, str] = (".weight", ".weight")  # In the file, and in transformers.
    # For a half of a matrix, with a first dimension of heads: its suffixes for blocks and type.
    half: tuple[str, str] | None = None
    taken_from: tuple[str, Order] | None = None  # A small matrix that holds its rows among others.


class Biases(NamedTuple):
    """Parts of a layer that have a bias all together or not at all. A file may store only some."""

    switch: str | None  # The config's key for them, or None if the model always has them.
    parts: tuple[str, ...]
    only_zero: tuple[str, ...] = ()  # Those of them that transformers has, but vLLM would drop.


class Root(NamedTuple):
    """transformers' names for what every model has."""

    embedding: str = "model.embed_tokens"
    layers: str = "model.layers."
    others: str = "model."  # What the names in `outside_layers` begin with.
    last_norm: str | None = "model.norm"


class Family(NamedTuple):
    model_type: str  # transformers' name for it.
    layer: Mapping[str, Place] | Callable[[Any, int], Mapping[str, Place]]
    config: Callable[[Any, Config], Config] = lambda settings, common: {}
    pairs_rotated_rows: bool = False  # q and k are reordered for a RoPE on neighbours.
    norm_offset: float = 0.0  # What was added to every norm's weight.
    rotates_part: bool = False  # RoPE may leave the end of a head as it is.
    biases: tuple[Biases, ...] = ()
    outside_layers: Callable[[Any], Mapping[str, Place]] = lambda settings: {}
    settings: type[Settings] = Settings
    root: Callable[[Any], Root] = lambda settings: Root()
    is_encoder: bool = False  # It has no causal mask, and so writes no text.
    projections: tuple[str, ...] = ()  # The matrices that follow its pooling.


def norm(name: str) -> Place:
    return Place(name, lambda s: (s.hidden,))


def experts(parent: str, router: str = "gate", names: tuple = PROJECTIONS) -> dict[str, Place]:
    """`parent` ends in a dot, or is empty."""
    gate, up, down = names

    def inwards(s: Settings) -> tuple[int, ...]:
        return s.experts, s.expert_inner or s.inner, s.hidden

    return {
        "ffn_gate_inp": Place(f"{parent}{router}", lambda s: (s.experts, s.hidden)),
        "ffn_gate_exps": Place(f"{parent}experts.{{}}.{gate}", inwards),
        "ffn_up_exps": Place(f"{parent}experts.{{}}.{up}", inwards),
        "ffn_down_exps": Place(
            f"{parent}experts.{{}}.{down}", lambda s: (s.experts, s.hidden, inwards(s)[1])
        ),
    }


NORMS = {"attn_norm": norm("input_layernorm"), "ffn_norm": norm("post_attention_layernorm")}
OUTPUT = {"attn_output": Place("self_attn.o_proj", lambda s: (s.hidden, s.heads * s.head_size))}
ATTENTION = (
    NORMS
    | OUTPUT
    | {
        "attn_q": Place("self_attn.q_proj", lambda s: (s.heads * s.head_size, s.hidden)),
        "attn_k": Place("self_attn.k_proj", lambda s: (s.kv_heads * s.head_size, s.hidden)),
        "attn_v": Place("self_attn.v_proj", lambda s: (s.kv_heads * s.head_size, s.hidden)),
    }
)
QKV = ("attn_q", "attn_k", "attn_v")
ATTENTION_BIASES = (Biases("attention_bias", (*QKV, *OUTPUT)),)
HEAD_NORMS = {
    "attn_q_norm": Place("self_attn.q_norm", lambda s: (s.head_size,)),
    "attn_k_norm": Place("self_attn.k_norm", lambda s: (s.head_size,)),
}
DOWN = {"ffn_down": Place("mlp.down_proj", lambda s: (s.hidden, s.inner))}
MLP = DOWN | {
    "ffn_gate": Place("mlp.gate_proj", lambda s: (s.inner, s.hidden)),
    "ffn_up": Place("mlp.up_proj", lambda s: (s.inner, s.hidden)),
}
# Where the norm before the MLP keeps transformers' name.
RENAMED_NORM = {part: place for part, place in ATTENTION.items() if part != "ffn_norm"} | {
    "post_attention_norm": NORMS["ffn_norm"]
}
