"""Qwen3.5 in GGUF: three layers in four have linear attention, whose value heads are reordered."""

import torch

from vllm_plugin_lowbit.checkpoint.gguf import places
from vllm_plugin_lowbit.checkpoint.gguf.places import Config, Family, Order, Place
from vllm_plugin_lowbit.checkpoint.gguf.settings import Settings


def _key_channels(s: Settings) -> int:
    return 2 * s.linear_key_heads * s.linear_key_size


def _channels(s: Settings) -> int:
    return _key_channels(s) + s.linear_values


def _head_order(s: Settings) -> torch.Tensor:
    """llama.cpp stores the first value head of every key head, then the second, and so on."""
    return torch.arange(s.linear_value_heads).view(-1, s.linear_key_heads).T.flatten()


def _value_order(s: Settings) -> torch.Tensor:
    return torch.arange(s.linear_values).view(s.linear_value_heads, -1)[_head_order(s)].flatten()


def _channel_order(s: Settings) -> torch.Tensor:
    return torch.cat([torch.arange(_key_channels(s)), _key_channels(s) + _value_order(s)])


def _by_head(s: Settings) -> tuple[int, ...]:
    return s.linear_value_heads, s.hidden


NORMS = {part: place for part, place in places.RENAMED_NORM.items() if part.endswith("norm")}
FULL = (
    places.RENAMED_NORM
    | places.HEAD_NORMS
    | {"attn_q": Place("self_attn.q_proj", lambda s: (2 * s.heads * s.head_size, s.hidden))}
)
LINEAR = NORMS | {
    "attn_qkv": Place(
        "linear_attn.in_proj_qkv", lambda s: (_channels(s), s.hidden), rows=_channel_order
    ),
    "attn_gate": Place(
        "linear_attn.in_proj_z", lambda s: (s.linear_values, s.hidden), rows=_value_order
    ),
    "ssm_alpha": Place("linear_attn.in_proj_a", _by_head, rows=_head_order),
    "ssm_beta": Place("linear_attn.in_proj_b", _by_head, rows=_head_order),
    "ssm_out": Place(
        "linear_attn.out_proj", lambda s: (s.hidden, s.linear_values), columns=_value_order
    ),
    "ssm_conv1d": Place(
        "linear_attn.conv1d",
        lambda s: (_channels(s), s.linear_taps),
        rows=_channel_order,
        restore=lambda filters: filters[:, None],
    ),
    "ssm_norm": Place(  # The one norm that is stored as it is used.
        "linear_attn.norm",
        lambda s: (s.linear_values // s.linear_value_heads,),
        restore=torch.clone,
    ),
    "ssm_a": Place(
        "linear_attn.A_log",
        lambda s: (s.linear_value_heads,),
        rows=_head_order,
        restore=lambda rates: rates.neg().log(),
        endings=("", ""),
    ),
    "ssm_dt": Place(
        "linear_attn.dt_bias",
        lambda s: (s.linear_value_heads,),
        rows=_head_order,
        endings=(".bias", ""),
    ),
}
EXPERTS = places.experts("mlp.") | {
    "ffn_gate_inp_shexp": Place(
        "mlp.shared_expert_gate", lambda s: (s.hidden,), restore=torch.atleast_2d
    ),
    "ffn_gate_shexp": Place("mlp.shared_expert.gate_proj", lambda s: (s.shared_inner, s.hidden)),
    "ffn_up_shexp": Place("mlp.shared_expert.up_proj", lambda s: (s.shared_inner, s.hidden)),
    "ffn_down_shexp": Place("mlp.shared_expert.down_proj", lambda s: (s.hidden, s.shared_inner)),
}


def _dense(s: Settings, common: Config) -> Config:
    sections = {"mrope_section": s.rope_sections[:3], "mrope_interleaved": True}
    return {
        "layer_types": [
            "linear_attention" if s.is_recurrent(i) else "full_attention" for i in range(s.layers)
        ],
        "linear_conv_kernel_dim": s.linear_taps,
        "linear_key_head_dim": s.linear_key_size,
        "linear_num_key_heads": s.linear_key_heads,
        "linear_num_value_heads": s.linear_value_heads,
        "linear_value_head_dim": s.linear_values // s.linear_value_heads,
        "mamba_ssm_dtype": "float32",
        # Left out, the factor would be a quarter.
        "rope_parameters": {"partial_rotary_factor": 1.0} | common["rope_parameters"] | sections,
    }


def _with_experts(s: Settings, common: Config) -> Config:
    return _dense(s, common) | {
        "num_experts": s.experts,
        "num_experts_per_tok": s.chosen_experts,
        "moe_intermediate_size": s.expert_inner,
        "shared_expert_intermediate_size": s.shared_inner,
    }


def layer_places(s: Settings, index: int) -> dict[str, Place]:
    return (LINEAR if s.is_recurrent(index) else FULL) | (EXPERTS if s.experts else places.MLP)


DENSE = Family("qwen3_5_text", layer_places, _dense, norm_offset=1.0, rotates_part=True)
WITH_EXPERTS = DENSE._replace(model_type="qwen3_5_moe_text", config=_with_experts)


def _gate_rows(which: int) -> Order:
    """For each key head, the file has b for its value heads, and then a."""

    def rows(s: Settings) -> torch.Tensor:
        every = torch.arange(2 * s.linear_value_heads).view(s.linear_key_heads, 2, -1)
        return every[:, which].flatten()

    return rows


def _next_layer(s: Settings, index: int) -> dict[str, Place]:
    """llama.cpp takes Qwen3-Next apart into a Qwen3.5, whose value heads keep their order."""
    found = {
        part: place._replace(rows=None, columns=None)
        for part, place in layer_places(s, index).items()
    }
    if s.is_recurrent(index):
        for which, part in enumerate(("ssm_beta", "ssm_alpha")):
            found[part] = found[part]._replace(taken_from=("ssm_ba", _gate_rows(which)))
    return found


def _next_config(s: Settings, common: Config) -> Config:
    config = WITH_EXPERTS.config(s, common)
    # Text has the same position along each of Qwen3.5's three axes, so any sections serve.
    pairs = (s.rotated or s.head_size) // 2
    config["rope_parameters"]["mrope_section"] = [(pairs + extra) // 3 for extra in (2, 1, 0)]
    return config


NEXT = WITH_EXPERTS._replace(layer=_next_layer, config=_next_config)
