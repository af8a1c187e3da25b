"""A model's towers on our kernels: their attention, their patches' embedding, and their plans."""

import math
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import MMEncoderAttention
from vllm.model_executor.layers.conv import Conv2dLayer, Conv3dLayer

from vllm_plugin_lowbit import kernels
from vllm_plugin_lowbit.kernels.attention import encoder_attention
from vllm_plugin_lowbit.serving.cpu.attention.encoder import TRIAL_STARTS
from vllm_plugin_lowbit.serving.cpu.planning.planned_part import Call, PlannedPart, SharedMemory
from vllm_plugin_lowbit.serving.log_lines import logger
from vllm_plugin_lowbit.serving.models.traits import TOWER_BLOCKS
from vllm_plugin_lowbit.step_plan import PLAN_FAILURES
from vllm_plugin_lowbit.weight import QuantizedWeight

OF_SEQUENCES = ("cu_seqlens", "max_seqlen", "sequence_lengths")


def even_starts(images: int, patches: int) -> Tensor:
    return torch.arange(images + 1, dtype=torch.int32) * patches


def within_images(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    starts: Tensor | None = None,
) -> Tensor:
    """Of [images, patches, heads, size]. `starts` cuts a single row into images or windows."""
    starts = TRIAL_STARTS.get(starts)
    if starts is None:
        starts = even_starts(*query.shape[:2])
    out = query.new_empty(*query.shape[:3], values.shape[3])
    query, keys, values = (each.flatten(0, 1) for each in (query, keys, values))
    encoder_attention(out.flatten(0, 1), query, keys, values, starts.int(), scale=scale)
    return out


@MMEncoderAttention.register_oot
class TowerAttention(MMEncoderAttention):
    def _forward_sdpa(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cu_seqlens: Tensor | None = None,
    ) -> Tensor:
        images, patches = query.shape[:2]
        if key.shape[1] != patches or (cu_seqlens is not None and images > 1):
            return super()._forward_sdpa(query, key, value, cu_seqlens)
        heads = self.view_qkv_to_4d(query, key, value, images, patches, patches)
        return within_images(*heads, self.scale, cu_seqlens).view(query.shape)


class _Patches:
    """A convolution whose stride is its size. PyTorch would take one thread, and 16-bit floats."""

    _packed: kernels.PackedWeight | None = None

    def _forward_mulmat(self: Any, x: Tensor) -> Tensor:
        if self._packed is None:
            self._packed = kernels.pack(QuantizedWeight(self.weight.detach().flatten(1)))
        axes = len(self.kernel_size)
        for axis, size in enumerate(self.kernel_size):
            x = x.unfold(2 + axis, size, size)
        patches = x.movedim(1, 1 + axes).flatten(1 + axes)
        return kernels.linear(patches, self._packed, self.bias).movedim(-1, 1)


@Conv2dLayer.register_oot
class FlatPatches(_Patches, Conv2dLayer):
    pass


@Conv3dLayer.register_oot
class DeepPatches(_Patches, Conv3dLayer):
    pass


def plan_towers(model: torch.nn.Module) -> None:
    """Each block gets its plan with the first image, whose values it is checked on."""
    memory = SharedMemory()
    for block in model.modules():
        if type(block).__name__ in TOWER_BLOCKS:
            block.forward = PlannedBlock(block, memory)


class PlannedBlock:
    part: PlannedPart | None = None

    def __init__(self, block: torch.nn.Module, memory: SharedMemory) -> None:
        self._block, self._eager, self._memory = block, block.forward, memory
        self._was_tried = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        of_sequences = {name: kwargs[name] for name in OF_SEQUENCES if name in kwargs}
        own = {name: value for name, value in kwargs.items() if name not in of_sequences}
        tokens = tuple((*args, *own.values())[0].shape[:-1])
        has_mask = any(own.get(name) is not None for name in ("attention_mask", "varlen"))
        if has_mask or len(tokens) != 2 or not math.prod(tokens):
            return self._eager(*args, **kwargs)
        call = Call((args, own), tokens)
        if not self._was_tried:
            self._make_plan(call, tokens, of_sequences)
        if self.part is None or not self.part.takes(call):
            return self._eager(*args, **kwargs)
        listed = of_sequences.get("cu_seqlens")
        return self.part.run(call, tokens, even_starts(*tokens) if listed is None else listed)

    def _make_plan(self, call: Call, tokens: tuple[int, ...], of_sequences: dict) -> None:
        self._was_tried = True

        def forward(*args: Any, **kwargs: Any) -> Any:
            return self._eager(*args, **kwargs, **of_sequences)

        try:
            self.part = PlannedPart(self._block, forward, call, tokens, self._memory)
        except PLAN_FAILURES as reason:
            logger.info_once("lowbit: a tower runs without a step plan, because %s.", str(reason))
