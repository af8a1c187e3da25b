"""Mamba-2 on our kernels. Importing this replaces vLLM's layer."""

import math
from typing import Any

import torch
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2

from vllm_plugin_lowbit.kernels.recurrence import Recurrence, convolution, state_space
from vllm_plugin_lowbit.serving.cpu.attention.recurrent import RecurrentLayer


@MambaMixer2.register_oot
class LowbitMamba(RecurrentLayer, MambaMixer2):
    conv1d: Any
    model_config: Any

    def recurrences(self) -> list[Recurrence]:
        # vLLM's own layer ignores these, but transformers applies them.
        limits = getattr(self.model_config.hf_text_config, "time_step_limit", None) or (0, math.inf)
        sizes = self.n_groups // self.tp_size, self.ssm_state_size, self.head_dim
        return [
            convolution(self.conv1d.weight, self.conv1d.bias, silu=True),
            state_space(self.A, self.dt_bias, self.D, limits, *sizes),
        ]

    def forward(
        self, hidden_states: torch.Tensor, mup_vector: torch.Tensor | None = None
    ) -> torch.Tensor:
        projected = self.in_proj(hidden_states)[0]
        if mup_vector is not None:
            projected = projected * mup_vector
        widths = [self.tped_intermediate_size, self.tped_conv_size, self.tped_dt_size]
        output_gate, inputs, steps = projected.split(widths, -1)
        return self.out_proj(self.norm(self.recur(inputs, steps), output_gate))[0]
