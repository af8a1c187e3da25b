"""Gemma 4's tower is transformers' own code, which pads every image and masks the padding."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import AttentionInterface
from transformers.modeling_outputs import BaseModelOutput

from vllm_plugin_lowbit.installation import NAME
from vllm_plugin_lowbit.serving.cpu.attention.tower import within_images

Tensor = torch.Tensor


def run_without_padding(model: torch.nn.Module) -> None:
    encoders: Any = (
        each for each in model.modules() if type(each).__name__ == "Gemma4VisionEncoder"
    )
    for encoder in encoders:
        AttentionInterface.register(NAME, _attend)
        encoder.config._attn_implementation = NAME  # transformers makes no mask for an unknown one.
        vars(encoder)["forward"] = partial(_each_image, encoder.forward)


def _attend(
    layer: Any, query: Tensor, keys: Tensor, values: Tensor, mask: None, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    query, keys, values = (each.transpose(1, 2) for each in (query, keys, values))
    return within_images(query, keys, values, scaling), None


def _each_image(
    encode: Callable, inputs_embeds: Tensor, attention_mask: Tensor, pixel_position_ids: Tensor
) -> BaseModelOutput:
    states: Any = torch.zeros_like(inputs_embeds)
    for image, is_real in enumerate(attention_mask):
        patches, places = (
            each[image, is_real][None] for each in (inputs_embeds, pixel_position_ids)
        )
        states[image, is_real] = encode(patches, None, places).last_hidden_state[0]
    return BaseModelOutput(last_hidden_state=states)
