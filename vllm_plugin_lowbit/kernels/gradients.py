"""Autograd for the operators. Weights are frozen, and rounding an activation has a slope of 1.

The packed bytes are kept as plain attributes, since `save_for_backward` would refuse those of a
model that was loaded in inference mode.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from vllm_plugin_lowbit.kernels.dense import Activations, linear, with_unit_stride
from vllm_plugin_lowbit.kernels.experts import (
    NONLINEARITIES,
    SWIGLU_LIMIT,
    SWIGLU_SLOPE,
    PackedExperts,
    unstack,
)

FUNCTIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu2": lambda x: functional.relu(x).square(),
}


def activate(name: str, up: torch.Tensor, gate: torch.Tensor | None = None) -> torch.Tensor:
    """What an expert does between its products."""
    if gate is None:
        return FUNCTIONS[name](up)
    if name != "clamped_swiglu":
        return FUNCTIONS[name](gate) * up
    gate = gate.clamp(max=SWIGLU_LIMIT)
    return gate * torch.sigmoid(SWIGLU_SLOPE * gate) * (up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1)


def _keep_weight(ctx: Any, inputs: Sequence[Any], output: torch.Tensor) -> None:
    ctx.weight = inputs[1:3]


def _keep_weight_and_bias(ctx: Any, inputs: Sequence[Any], output: torch.Tensor) -> None:
    ctx.weight, bias = inputs[1:3], inputs[3]
    ctx.bias_shape = None if bias is None else bias.shape


def _linear(ctx: Any, grad: torch.Tensor) -> tuple:
    of_x = of_bias = None
    if ctx.needs_input_grad[0]:
        of_x = torch.ops.lowbit.linear_grad_input.default(grad, *ctx.weight)
    if ctx.bias_shape is not None and ctx.needs_input_grad[3]:
        of_bias = grad.sum(0).view(ctx.bias_shape)
    return of_x, None, None, of_bias, None


def _linear_grad_input(ctx: Any, grad: torch.Tensor) -> tuple:
    product = torch.ops.lowbit.linear.default(with_unit_stride(grad), *ctx.weight, None, False)
    return product, None, None


def _keep_routes(ctx: Any, inputs: Sequence[Any], output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.settings = inputs[3:]


def _moe(ctx: Any, grad: torch.Tensor) -> tuple:
    """Runs each expert again, so that the forward pass keeps none of their inner values."""
    x, weights, ids = ctx.saved_tensors
    *fields, nonlinearity, quantize, biases = ctx.settings
    stacks = [PackedExperts(*fields[at : at + 3]) for at in (0, 3, 6) if fields[at] is not None]
    activations: Activations = "auto" if quantize else "float"
    of_x, of_weights = torch.zeros_like(x), torch.zeros_like(weights)
    experts = list(zip(*map(unstack, stacks), strict=True))
    for expert in ids.unique().tolist():
        if expert not in range(len(experts)) or any(part is None for part in experts[expert]):
            continue
        parts: Any = experts[expert]
        sizes = [part.out_features for part in parts]
        own = [None] * len(parts) if biases is None else biases[expert].split(sizes)
        *inner, down = (
            partial(linear, weight=part, bias=bias, activations=activations)
            for part, bias in zip(parts, own, strict=True)
        )
        tokens, places = torch.where(ids == expert)
        with torch.enable_grad():
            rows, shares = (
                t.detach().requires_grad_() for t in (x[tokens], weights[tokens, places])
            )
            out = down(activate(NONLINEARITIES[nonlinearity], *(f(rows) for f in inner[::-1])))
            weighted = (out * shares[:, None]).to(x.dtype)
        of_rows, of_weights[tokens, places] = torch.autograd.grad(
            weighted, (rows, shares), grad[tokens]
        )
        of_x.index_add_(0, tokens, of_rows)
    return of_x, of_weights, None, *[None] * len(ctx.settings)


torch.library.register_autograd("lowbit::linear", _linear, setup_context=_keep_weight_and_bias)
torch.library.register_autograd(
    "lowbit::linear_grad_input", _linear_grad_input, setup_context=_keep_weight
)
torch.library.register_autograd("lowbit::moe", _moe, setup_context=_keep_routes)
