"""Phi-MoE, of whose config vLLM's code assumes the published model's values."""

import math
from typing import Any

import torch
from transformers import PreTrainedConfig

JITTER = 0.01  # Even at inference, it decides which experts share a token's weight.


def check_router(config: PreTrainedConfig) -> None:
    if config.model_type == "phimoe" and not math.isclose(config.router_jitter_noise, JITTER):
        raise NotImplementedError(
            f"router_jitter_noise is {config.router_jitter_noise}, but vLLM runs Phi-MoE only with "
            f"{JITTER}."
        )


def drop_absent_biases(model: torch.nn.Module, config: PreTrainedConfig) -> None:
    if type(model).__name__ != "PhiMoEForCausalLM":
        return
    is_stored = dict.fromkeys(("qkv_proj", "o_proj"), config.attention_bias)
    is_stored["lm_head"] = config.lm_head_bias
    layer: Any
    for name, layer in model.named_modules():
        if not is_stored.get(name.rpartition(".")[2], True):
            layer.bias = None
