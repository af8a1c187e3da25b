"""LFM2's gated short convolution on our kernel. Importing this replaces vLLM's layer."""

from typing import Any

import torch
from vllm.model_executor.layers.mamba.short_conv import ShortConv

from vllm_plugin_lowbit.kernels.recurrence import Recurrence, convolution
from vllm_plugin_lowbit.serving.cpu.attention.recurrent import RecurrentLayer


@ShortConv.register_oot
class LowbitShortConvolution(RecurrentLayer, ShortConv):
    conv: Any

    def recurrences(self) -> list[Recurrence]:
        return [convolution(self.conv.weight, self.conv.bias, silu=False)]

    def forward(self, hidden_states: torch.Tensor, output: torch.Tensor) -> None:
        input_gate, output_gate, x = self.in_proj(hidden_states)[0].chunk(3, -1)
        output.copy_(self.out_proj(output_gate * self.recur(input_gate * x))[0])
