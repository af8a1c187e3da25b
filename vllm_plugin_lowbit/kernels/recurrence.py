"""Layers that keep a state of fixed size for each sequence. See `csrc/cpu/recurrence.h`."""

from typing import NamedTuple

import torch

from vllm_plugin_lowbit.kernels.attention import Sequences
from vllm_plugin_lowbit.kernels.dense import with_unit_stride


class Recurrence(NamedTuple):
    rule: str
    weights: torch.Tensor
    groups: int
    heads: int
    rows: int
    columns: int

    @property
    def input_size(self) -> int:
        return 2 * self.groups * self.rows + self.heads * self.columns

    @property
    def gate_size(self) -> int:
        return self.heads * {"delta_rule": 2, "state_space": 1}.get(self.rule, 0)

    def run(
        self,
        inputs: torch.Tensor,
        gates: torch.Tensor | None,
        sequences: Sequences,
        states: torch.Tensor,
        drafts: torch.Tensor | None = None,
        saved: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Moves each sequence's fp32 state on, and returns each token's result in fp32.

        The last `drafts[s]` tokens of sequence s leave its state alone. Their inputs and gates go
        to the next rows of `saved`.
        """
        out = inputs.new_zeros(len(inputs), self.heads * self.columns, dtype=torch.float32)
        operands = (x if x is None else with_unit_stride(x.float()) for x in (inputs, gates))
        states = states.view(len(states), states[0].numel())
        torch.ops.lowbit.recur.default(
            out, *operands, *sequences.tensors(), states, *self, drafts, saved
        )
        return out


def convolution(filters: torch.Tensor, bias: torch.Tensor | None, *, silu: bool) -> Recurrence:
    """Causal, and of each channel alone. `filters` is [channels, 1, taps], as in torch."""
    channels, _, taps = filters.shape
    weights = _rows(*filters[:, 0].T, torch.zeros(channels) if bias is None else bias)
    rule = "silu_convolution" if silu else "convolution"
    return Recurrence(rule, weights, 0, 1, taps - 1, channels)


def delta_rule(
    log_rates: torch.Tensor, biases: torch.Tensor, key_heads: int, key_size: int, value_size: int
) -> Recurrence:
    """Gated linear attention. The tensors have a value for each value head."""
    weights = _rows(log_rates, biases)
    return Recurrence("delta_rule", weights, key_heads, len(biases), key_size, value_size)


def state_space(
    rates: torch.Tensor,
    biases: torch.Tensor,
    skips: torch.Tensor,
    step_limits: tuple[float, float],
    groups: int,
    state_size: int,
    head_size: int,
) -> Recurrence:
    """Mamba-2's scan. The tensors are its A, dt_bias and D, each with a value for each head."""
    limits = (torch.full(rates.shape, limit, dtype=torch.float32) for limit in step_limits)
    weights = _rows(rates, biases, *limits, skips)
    return Recurrence("state_space", weights, groups, len(rates), state_size, head_size)


def _rows(*vectors: torch.Tensor) -> torch.Tensor:
    return torch.stack([vector.detach().float() for vector in vectors])
