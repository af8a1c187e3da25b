"""Qwen3-Next in GGUF. llama.cpp takes its projections apart, which makes it a Qwen3.5."""

import torch

from vllm_plugin_lowbit.checkpoint.gguf.families import qwen35
from vllm_plugin_lowbit.checkpoint.gguf.places import Config, Order, Place
from vllm_plugin_lowbit.checkpoint.gguf.settings import Settings


def _gate_rows(which: int) -> Order:
    """For each key head, the file has b for its value heads, and then a."""

    def rows(s: Settings) -> torch.Tensor:
        every = torch.arange(2 * s.linear_value_heads).view(s.linear_key_heads, 2, -1)
        return every[:, which].flatten()

    return rows


def _layer(s: Settings, index: int) -> dict[str, Place]:
    """Unlike Qwen3.5's, its value heads keep their order."""
    found = {
        part: place._replace(rows=None, columns=None)
        for part, place in qwen35.layer_places(s, index).items()
    }
    if s.is_recurrent(index):
        for which, part in enumerate(("ssm_beta", "ssm_alpha")):
            found[part] = found[part]._replace(taken_from=("ssm_ba", _gate_rows(which)))
    return found


def _config(s: Settings, common: Config) -> Config:
    config = qwen35.WITH_EXPERTS.config(s, common)
    # Text has the same position along each of Qwen3.5's three axes, so any sections serve.
    pairs = (s.rotated or s.head_size) // 2
    config["rope_parameters"]["mrope_section"] = [(pairs + extra) // 3 for extra in (2, 1, 0)]
    return config


FAMILY = qwen35.WITH_EXPERTS._replace(layer=_layer, config=_config)
