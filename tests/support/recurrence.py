"""A recurrent layer of each rule, with inputs for a few sequences, and its result in float64."""

from dataclasses import dataclass

import torch
from torch.nn import functional

from vllm_plugin_lowbit.kernels import recurrence

GROUPS, HEADS, ROWS, COLUMNS, TAPS = 2, 4, 32, 48, 4
SEQUENCES, LENGTH = 3, 40
RULES = ["convolution", "silu_convolution", "delta_rule", "state_space"]  # In the library's order.


def convolve(x, _, history, weights, groups):
    window = torch.cat([history[0], x[None]])
    history[0] = window[1:]
    weights = weights.view(len(window) + 1, -1)
    return (window * weights[:-1]).sum(0) + weights[-1]


def by_head(x, groups, memory):
    return x.view(groups, 1, -1).repeat_interleave(len(memory) // groups, 0)


def delta_rule(x, gates, memory, weights, groups):
    heads, rows, columns = memory.shape
    *pair, value = x.split([groups * rows, groups * rows, heads * columns])
    pair = (by_head(part, groups, memory) for part in pair)
    query, key = (part / (part.square().sum(2, keepdim=True) + 1e-6).sqrt() for part in pair)
    (written, forgotten), (log_rate, bias) = gates.view(2, -1, 1, 1), weights.view(2, -1, 1, 1)
    memory *= (-log_rate.exp() * functional.softplus(forgotten + bias)).exp()
    memory += key.mT * (value.view(heads, 1, -1) - key @ memory) * written.sigmoid()
    return (query @ memory).flatten() / rows**0.5


def state_space(x, gates, memory, weights, groups):
    heads, rows, columns = memory.shape
    value, *pair = x.split([heads * columns, groups * rows, groups * rows])
    value, (key, query) = value.view(heads, 1, -1), (by_head(part, groups, memory) for part in pair)
    rate, bias, least, greatest, skip = weights.view(5, -1, 1, 1)
    step = functional.softplus(gates.view(-1, 1, 1) + bias).clamp(least, greatest)
    memory *= (rate * step).exp()
    memory += key.mT * value * step
    return (query @ memory + skip * value).flatten()


# Each takes one token, and moves a [heads, rows, columns] state on.
STEPS = {
    "convolution": convolve,
    "silu_convolution": lambda *arguments: functional.silu(convolve(*arguments)),
    "delta_rule": delta_rule,
    "state_space": state_space,
}


def by_token(rule, inputs, gates, state, weights, groups):
    gates = inputs if gates is None else gates
    for x, own in zip(inputs.double(), gates.double(), strict=True):
        yield STEPS[rule](x, own, state, weights.double(), groups)


@dataclass
class Layer:
    rule: recurrence.Recurrence
    inputs: torch.Tensor
    gates: torch.Tensor
    states: torch.Tensor

    def arguments(self, spans):
        """`spans` gives the (start, stop) of each sequence's tokens."""
        inputs, gates = (
            torch.cat([each[a:b] for each, (a, b) in zip(tensor, spans, strict=False)])
            for tensor in (self.inputs, self.gates)
        )
        starts = torch.tensor([0] + [b - a for a, b in spans]).cumsum(0).int()
        lengths = torch.tensor([b for _, b in spans]).int()
        blocks = torch.tensor([[2], [0], [1]])[: len(spans)].int()
        out = torch.zeros(len(inputs), self.rule.heads * self.rule.columns)
        gates = gates if self.rule.gate_size else None
        return out, inputs, gates, starts, lengths, blocks, self.states, *self.rule

    def run(self, spans):
        arguments = self.arguments(spans)
        torch.ops.lowbit.recur(*arguments)
        return arguments[0].split([b - a for a, b in spans])

    def expected(self, sequence):
        name, weights, groups, *shape = self.rule
        operands = self.inputs[sequence], self.gates[sequence], torch.zeros(shape).double()
        return torch.stack(list(by_token(name, *operands, weights, groups))).float()


def make_layer(name, old_state=0.0):
    rates, (biases, skips) = torch.linspace(-5, 1, HEADS), torch.randn(2, HEADS)
    sizes = GROUPS, ROWS, COLUMNS
    if name == "delta_rule":
        rule = recurrence.delta_rule(rates, biases, *sizes)
    elif name == "state_space":
        rule = recurrence.state_space(-rates.exp(), biases, skips, (0.01, 4.0), *sizes)
    else:
        filters, bias = torch.randn(304, 1, TAPS), torch.randn(304)
        rule = recurrence.convolution(filters, bias, silu="silu" in name)
    return Layer(
        rule,
        torch.randn(SEQUENCES, LENGTH, rule.input_size) / 4,
        torch.randn(SEQUENCES, LENGTH, rule.gate_size) * 3,
        torch.full((SEQUENCES, rule.heads * rule.rows * rule.columns), old_state),
    )
