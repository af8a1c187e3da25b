"""Gemma 4's tower is transformers' own code, which pads every image and masks the padding."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import AttentionInterface
from transformers.modeling_outputs import BaseModelOutput

from vllm_plugin_lowbit.installation import NAME

Tensor = torch.Tensor


def run_tower_without_padding(model: torch.nn.Module, within_images: Callable) -> None:
    """`within_images` is the attention that takes the place of transformers'."""

    def attend(
        layer: Any,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: None,
        scaling: float,
        **_: Any,
    ) -> tuple[Tensor, None]:
        by_patch = (heads.transpose(1, 2) for heads in (query, keys, values))
        return within_images(*by_patch, scaling), None

    encoder: Any
    for encoder in model.modules():
        if type(encoder).__name__ == "Gemma4VisionEncoder":
            AttentionInterface.register(NAME, attend)
            encoder.config._attn_implementation = NAME  # An unknown one gets no mask.
            encoder.forward = partial(_each_image, encoder.forward)


def _each_image(
    encode: Callable, inputs_embeds: Tensor, attention_mask: Tensor, pixel_position_ids: Tensor
) -> BaseModelOutput:
    states: Any = torch.zeros_like(inputs_embeds)
    for image, is_real in enumerate(attention_mask):
        patches = inputs_embeds[image, is_real][None]
        places = pixel_position_ids[image, is_real][None]
        states[image, is_real] = encode(patches, None, places).last_hidden_state[0]
    return BaseModelOutput(last_hidden_state=states)
