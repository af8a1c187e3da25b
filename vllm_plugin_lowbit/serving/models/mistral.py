"""Ministral 3's attention temperature, which grows with the position."""

from functools import partial
from typing import Any

import torch
from transformers import PreTrainedConfig

MODEL_TYPES = ("ministral3", "mistral4")


def tabulate_temperature(model: torch.nn.Module, positions: int) -> None:
    """The step plan would leave the formula's `floor` to PyTorch."""
    layers: list[Any] = [x for x in model.modules() if getattr(x, "do_llama_4_scaling", False)]
    if layers:
        table = layers[0]._get_llama_4_attn_scale(torch.arange(positions, dtype=torch.float32))
        for layer in layers:
            layer.temperatures = table
            layer._get_llama_4_attn_scale = partial(torch.index_select, table, 0)


def spell_temperature_for_vllm(text_config: PreTrainedConfig) -> None:
    """vLLM reads only the key of Mistral's own params.json, and not transformers'."""
    rope = getattr(text_config, "rope_parameters", None) or {}
    if text_config.model_type in MODEL_TYPES and (beta := rope.get("llama_4_scaling_beta")):
        period = rope.get("original_max_position_embeddings", text_config.max_position_embeddings)
        text_config.llama_4_scaling = {"beta": beta, "original_max_position_embeddings": period}
