"""Qwen3.5 in GGUF: three layers in four have linear attention, whose value heads are reordered."""

from typing import Any

import torch

from vllm_plugin_lowbit.checkpoint.gguf.places import Config, Family, Order
from vllm_plugin_lowbit.checkpoint.gguf.settings import Settings


def _by_value_head(config: Any, count: int) -> torch.Tensor:
    """llama.cpp stores the first value head of every key head, then the second, and so on."""
    heads = torch.arange(config.linear_num_value_heads).view(-1, config.linear_num_key_heads)
    return torch.arange(count).view(heads.numel(), -1)[heads.T.flatten()].flatten()


def _after_the_keys(config: Any, count: int) -> torch.Tensor:
    keys = 2 * config.linear_num_key_heads * config.linear_key_head_dim
    return torch.cat([torch.arange(keys), keys + _by_value_head(config, count - keys)])


def _config(s: Settings, common: Config) -> Config:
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
        "rope_parameters": common["rope_parameters"] | sections,
    }


ROWS = {
    **dict.fromkeys(("attn_qkv", "ssm_conv1d"), _after_the_keys),
    **dict.fromkeys(("attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"), _by_value_head),
}
DENSE = Family(
    "qwen3_5_text",
    _config,
    rotates_part=True,
    rows=ROWS,
    columns={"ssm_out": _by_value_head},
    norm_offset=1.0,
)
WITH_EXPERTS = DENSE._replace(model_type="qwen3_5_moe_text", named_as="qwen35moe")


def _gates(which: int) -> Order:
    """For each key head, `ssm_ba` has b for its value heads, and then a."""

    def rows(config: Any, count: int) -> torch.Tensor:
        return torch.arange(count).view(config.linear_num_key_heads, 2, -1)[:, which].flatten()

    return rows


def _inputs(wanted: slice) -> Order:
    """For each key head, the `ssm_in` of early files has its q, k, v and z."""

    def rows(config: Any, count: int) -> torch.Tensor:
        heads, key = (
            torch.arange(count).view(config.linear_num_key_heads, -1),
            config.linear_key_head_dim,
        )
        values = heads.shape[1] // 2 - key
        runs = heads.split([key, key, values, values], dim=1)
        return torch.cat([run.flatten() for run in runs[wanted]])

    return rows


def _next_config(s: Settings, common: Config) -> Config:
    config = _config(s, common)
    # Text has the same position along each of Qwen3.5's three axes, so any sections serve.
    pairs = (s.rotated or s.head_size) // 2
    config["rope_parameters"]["mrope_section"] = [(pairs + extra) // 3 for extra in (2, 1, 0)]
    return config


# Taken apart, Qwen3-Next is a Qwen3.5 whose value heads keep their order.
NEXT = WITH_EXPERTS._replace(
    config=_next_config,
    rows={},
    columns={},
    taken_from={
        "ssm_beta": ("ssm_ba", _gates(0)),
        "ssm_alpha": ("ssm_ba", _gates(1)),
        "attn_qkv": ("ssm_in", _inputs(slice(3))),
        "attn_gate": ("ssm_in", _inputs(slice(3, 4))),
    },
)
