"""PEFT's LoRA layer, fused for a packed base."""

from typing import Any

import torch
from peft.tuners.lora import Linear

from vllm_plugin_lowbit.hf.weight_view import FROZEN


class FastLoraLinear(Linear):
    """Scales B's product and adds it to the base output in one `addmm_`.

    That is in place, since glibc seldom reuses the hole that a large temporary leaves.
    """

    def forward(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        names = [name for name in self.active_adapters if name in self.lora_A]
        is_special = any(name in self.lora_variant or self.lora_bias[name] for name in names)
        is_watched = self.base_layer._forward_hooks or self.base_layer._backward_hooks
        if self.disable_adapters or is_special or is_watched or args or kwargs:
            return super().forward(x, *args, **kwargs)
        rows = x.reshape(-1, x.shape[-1])
        out = self.base_layer(rows)
        dtype = out.dtype
        for name in names:
            down, up = self.lora_A[name], self.lora_B[name].get_parameter("weight")
            inner = down(self.lora_dropout[name](self._cast_input_dtype(rows, up.dtype)))
            out = out.to(inner.dtype).addmm_(inner, up.T.to(inner.dtype), alpha=self.scaling[name])
        return out.to(dtype).view(*x.shape[:-1], self.out_features)

    def merge(self, *args: Any, **kwargs: Any) -> None:
        raise RuntimeError(FROZEN)
