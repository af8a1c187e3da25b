"""Llama 4: its stacked experts, the order of its queries and keys, and its temperature."""

import re
from collections.abc import Callable
from typing import Any

import torch
from vllm.config import ModelConfig

from vllm_plugin_lowbit.formats.base import Tensors
from vllm_plugin_lowbit.formats.stored import CHECK_FILES, CheckpointError

Tensor = torch.Tensor
STACKED = re.compile(r"(.+\.feed_forward\.experts)\.(gate_up|down)_proj(?:_(\w+))?")
QUERIES_OR_KEYS = re.compile(r"layers\.\d+\.self_attn\.[qk]_proj\.\w+$")


def keep_temperature_setting(model: ModelConfig) -> None:
    """vLLM would pass over config.json, and decide by the length of the context."""
    text = model.hf_text_config
    if text.model_type == "llama4_text":
        stored = {"attn_temperature_tuning": bool(text.attn_temperature_tuning)}
        model.override_generation_config = stored | model.override_generation_config


class Temperature(torch.nn.Module):
    """A table in the place of RoPE, in a layer without it. A step plan has no `floor`."""

    def __init__(self, factors: Tensor) -> None:
        super().__init__()
        self.factors = factors

    def forward(self, positions: Tensor, query: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        return (query * self.factors.index_select(0, positions)).to(query.dtype), keys


def complete_attention(model: torch.nn.Module, positions: int, on_gpu: bool) -> None:
    """Its RoPE turns neighbouring rows of q and k together.

    vLLM reorders those rows instead, but misses most formats' tensors and every adapter's.
    """
    from vllm.model_executor.layers.rotary_embedding import get_rope

    if (language_model := _language_model_in(model)) is None:
        return
    rope = language_model.config.rope_parameters
    temperature = None  # The layers share one.
    for layer in [layer for layer in language_model.modules() if hasattr(layer, "nope")]:
        if not layer.nope:
            layer.rotary_emb = get_rope(
                layer.head_dim, layer.max_position_embeddings, False, rope_parameters=rope
            )
        elif layer.attn_temperature_tuning and not on_gpu:
            temperature = temperature or Temperature(layer._get_attn_scale(torch.arange(positions)))
            layer.rotary_emb, layer.attn_temperature_tuning = temperature, False


def prepared(tensors: Tensors, model: torch.nn.Module) -> Tensors:
    """Each expert on its own, and q and k such that they reach their layer as they are stored."""
    if (language_model := _language_model_in(model)) is None:
        yield from tensors
        return
    for name, tensor in tensors:
        if stacked := STACKED.fullmatch(name):
            yield from _experts_of(stacked, tensor, language_model.config.num_local_experts)
        elif QUERIES_OR_KEYS.search(name) and tensor.dim() and "vision" not in name:
            yield name, _counter_ordered(name, tensor, language_model.permute_qk_weight_for_rotary)
        else:
            yield name, tensor


def _language_model_in(model: torch.nn.Module) -> Any:
    parts = (model, *model.children())
    return next((part for part in parts if type(part).__name__ == "Llama4ForCausalLM"), None)


def _experts_of(stacked: re.Match, tensor: Tensor, experts: int) -> Tensors:
    """A stack is [experts, inputs, outputs]. One of ModelOpt's scales may serve all of it."""
    layer, projection, suffix = stacked.groups("weight")
    roles, is_shared = projection.split("_"), tensor.numel() == 1
    if not is_shared and (tensor.dim() != 3 or len(tensor) != experts):
        raise CheckpointError(
            f"{stacked[0]} has shape {list(tensor.shape)}, but should be [{experts}, inputs, "
            f"outputs]. {CHECK_FILES}"
        )
    for expert in range(experts):
        parts = [tensor.clone() for _ in roles] if is_shared else tensor[expert].T.chunk(len(roles))
        for role, part in zip(roles, parts, strict=False):
            yield f"{layer}.{expert}.{role}_proj.{suffix}", part


def _counter_ordered(name: str, tensor: Tensor, reorder: Callable) -> Tensor:
    """`reorder` is vLLM's. What it does to the rows' numbers shows what it will do to the rows."""
    rows = torch.arange(len(tensor), device=tensor.device)
    try:
        _, order = reorder(name, rows)
    except RuntimeError:
        raise CheckpointError(
            f"{name} has {len(tensor)} rows, which vLLM's code for Llama 4 cannot divide among "
            "the heads. Use a checkpoint that has a scale for each row of q and k."
        ) from None
    if torch.equal(order, rows):
        return tensor
    as_bytes = tensor.contiguous().view(len(tensor), -1).view(torch.uint8)
    return as_bytes[order.argsort()].view(tensor.dtype).view(tensor.shape)
