"""vLLM's LoRA products on our operator, which the step plan can record."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU

from vllm_plugin_lowbit.kernels.dense import with_unit_stride


class LowbitPunicaWrapper(PunicaWrapperCPU):
    @contextlib.contextmanager
    def reading(self, slots: Tensor) -> Iterator[None]:
        """Takes each token's adapter from `slots`, so that a recording can follow them."""
        own, self._token_lora_indices = self._token_lora_indices, slots
        try:
            yield
        finally:
            self._token_lora_indices = own

    def add_shrink(
        self, y: Any, x: Tensor, lora_a_stacked: Sequence[Tensor], scale: float, **_: Any
    ) -> None:
        for inner, stacked in zip(y, lora_a_stacked, strict=True):
            product = self._product(x, stacked)
            inner.view(product.shape).add_(product if scale == 1 else product * scale)

    def add_expand(
        self,
        y: Tensor,
        x: Any,
        lora_b_stacked: Sequence[Tensor],
        output_slices: Sequence[int],
        offset_start: int = 0,
        add_inputs: bool = True,
        **_: Any,
    ) -> None:
        rows, start = y.view(-1, y.shape[-1]), offset_start
        for inner, stacked, size in zip(x, lora_b_stacked, output_slices, strict=True):
            part, product = rows[:, start : start + size], self._product(inner, stacked)
            (part.add_ if add_inputs else part.copy_)(product)
            start += size

    def _product(self, x: Tensor, stacked: Tensor) -> Tensor:
        rows = with_unit_stride(x.view(-1, x.shape[-1]))
        return torch.ops.lowbit.adapter_product.default(rows, stacked, self.token_lora_indices)
