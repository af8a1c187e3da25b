"""A gated linear attention layer with inputs for a few sequences, and its result in float64."""

from dataclasses import dataclass

import torch
from torch.nn import functional

KEY_HEADS, VALUE_HEADS, KEY_SIZE, VALUE_SIZE, TAPS = 2, 4, 32, 48, 4
WIDTHS = [KEY_HEADS * KEY_SIZE] * 2 + [VALUE_HEADS * VALUE_SIZE]
SEQUENCES, LENGTH = 3, 40


@dataclass
class Layer:
    inputs: torch.Tensor
    gates: torch.Tensor
    states: list
    weights: list

    def arguments(self, spans):
        """`spans` gives the (start, stop) of each sequence's tokens."""
        inputs, gates = (
            torch.cat([each[a:b] for each, (a, b) in zip(tensor, spans, strict=False)])
            for tensor in (self.inputs, self.gates)
        )
        starts = torch.tensor([0] + [b - a for a, b in spans]).cumsum(0).int()
        lengths = torch.tensor([b for _, b in spans]).int()
        blocks = torch.tensor([[2], [0], [1]])[: len(spans)].int()
        out, sizes = inputs.new_zeros(len(inputs), WIDTHS[2]), (KEY_HEADS, KEY_SIZE, VALUE_SIZE)
        return out, inputs, gates, starts, lengths, blocks, *self.states, *self.weights, *sizes

    def run(self, spans):
        arguments = self.arguments(spans)
        torch.ops.lowbit.gated_delta(*arguments)
        return arguments[0].split([b - a for a, b in spans])

    def expected(self, sequence):
        filters, log_rates, biases = (each.double() for each in self.weights)
        padded = functional.pad(self.inputs[sequence].double(), (0, 0, TAPS - 1, 0))
        mixed = functional.silu((padded.unfold(0, TAPS, 1) * filters.T).sum(2))
        *pair, values = mixed.split(WIDTHS, 1)
        pair = (x.view(LENGTH, KEY_HEADS, -1).repeat_interleave(2, 1) for x in pair)
        queries, keys = (x / (x.square().sum(2, keepdim=True) + 1e-6).sqrt() for x in pair)
        written, forgotten = self.gates[sequence].double().chunk(2, 1)
        decays = (-log_rates.exp() * functional.softplus(forgotten + biases)).exp()
        memory, results = torch.zeros(VALUE_HEADS, KEY_SIZE, VALUE_SIZE).double(), []
        for t, value in enumerate(values.view(LENGTH, VALUE_HEADS, 1, -1)):
            memory = memory * decays[t, :, None, None]
            change = (value - keys[t, :, None] @ memory) * written[t, :, None, None].sigmoid()
            memory = memory + keys[t, :, :, None] * change
            results.append((queries[t, :, None] @ memory).flatten() / KEY_SIZE**0.5)
        return torch.stack(results)


def make_layer(dtype=torch.float32, old_state=0.0):
    sizes = (TAPS - 1) * sum(WIDTHS), VALUE_HEADS * KEY_SIZE * VALUE_SIZE
    return Layer(
        torch.randn(SEQUENCES, LENGTH, sum(WIDTHS)).to(dtype),
        torch.randn(SEQUENCES, LENGTH, 2 * VALUE_HEADS).mul(3).to(dtype),
        [torch.full((SEQUENCES, size), old_state) for size in sizes],
        [
            torch.randn(TAPS, sum(WIDTHS)),
            torch.linspace(-5, 1, VALUE_HEADS),
            torch.randn(VALUE_HEADS),
        ],
    )
