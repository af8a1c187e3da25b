"""Packed weights in ordinary PyTorch models. This needs no vLLM."""

# ruff: noqa: F401  (it gathers the public names)
from typing import TYPE_CHECKING

from vllm_plugin_lowbit.hf.chats import read_chats
from vllm_plugin_lowbit.hf.layers import PackedLinear
from vllm_plugin_lowbit.hf.loading import load_model, load_tokenizer
from vllm_plugin_lowbit.hf.torchao import load_torchao_fp8_static_model

if TYPE_CHECKING:
    from peft import LoraConfig


def register_fast_lora(config: "LoraConfig") -> "LoraConfig":
    """Makes PEFT wrap packed layers in a fused layer, and returns `config`."""
    from vllm_plugin_lowbit.hf.lora import FastLoraLinear  # Nothing else needs PEFT.

    config._register_custom_module({PackedLinear: FastLoraLinear})
    return config
