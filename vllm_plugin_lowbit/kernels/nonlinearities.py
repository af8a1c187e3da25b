"""What an expert does between its products. The operators take each function by its name."""

from collections.abc import Callable
from typing import Literal, get_args

import torch
from torch.nn import functional

Nonlinearity = Literal["silu", "gelu", "gelu_tanh", "relu2", "clamped_swiglu"]
NONLINEARITIES = get_args(Nonlinearity)
SWIGLU_LIMIT, SWIGLU_SLOPE = 7.0, 1.702
FUNCTIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu2": lambda x: functional.relu(x).square(),
}


def activate(name: str, up: torch.Tensor, gate: torch.Tensor | None = None) -> torch.Tensor:
    if gate is None:
        return FUNCTIONS[name](up)
    if name != "clamped_swiglu":
        return FUNCTIONS[name](gate) * up
    gate = gate.clamp(max=SWIGLU_LIMIT)
    return gate * torch.sigmoid(SWIGLU_SLOPE * gate) * (up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1)
