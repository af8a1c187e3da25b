"""Autograd for the operators. Weights are frozen, and rounding an activation has a slope of 1.

The packed bytes are kept as plain attributes, since `save_for_backward` would refuse those of a
model that was loaded in inference mode.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from vllm_plugin_lowbit.kernels.cpu.openmp import shorten_spinning
from vllm_plugin_lowbit.kernels.dense import Activations, linear, with_unit_stride
from vllm_plugin_lowbit.kernels.experts import unstack
from vllm_plugin_lowbit.kernels.nonlinearities import activate
from vllm_plugin_lowbit.kernels.operators import ExpertLayer

Gradients = tuple[torch.Tensor | None, ...]


def _keep_weight(ctx: Any, inputs: Sequence[Any], output: torch.Tensor) -> None:
    _, ctx.packed, ctx.layout = inputs


def _keep_weight_and_bias(ctx: Any, inputs: Sequence[Any], output: torch.Tensor) -> None:
    _, ctx.packed, ctx.layout, bias, _ = inputs
    ctx.bias_shape = None if bias is None else bias.shape


def _linear(ctx: Any, grad: torch.Tensor) -> Gradients:
    of_x = of_bias = None
    if grad.device.type == "cpu":
        shorten_spinning()
    if ctx.needs_input_grad[0]:
        of_x = torch.ops.lowbit.linear_grad_input.default(grad, ctx.packed, ctx.layout)
    if ctx.bias_shape is not None and ctx.needs_input_grad[3]:
        of_bias = grad.sum(0).view(ctx.bias_shape)
    return of_x, None, None, of_bias, None


def _linear_grad_input(ctx: Any, grad: torch.Tensor) -> Gradients:
    x = with_unit_stride(grad)
    return torch.ops.lowbit.linear.default(x, ctx.packed, ctx.layout, None, False), None, None


def _keep_routes(ctx: Any, inputs: Sequence[Any], output: torch.Tensor) -> None:
    x, weights, ids, *layer = inputs
    ctx.save_for_backward(x, weights, ids)
    ctx.layer = ExpertLayer.of(layer)


def _moe(ctx: Any, grad: torch.Tensor) -> Gradients:
    """Runs each expert again, so that the forward pass keeps none of their inner values."""
    x, weights, ids = ctx.saved_tensors
    layer: ExpertLayer = ctx.layer
    activations: Activations = "auto" if layer.quantize_activations else "float"
    of_x, of_weights = torch.zeros_like(x), torch.zeros_like(weights)
    stacks = [unstack(stack) for stack in (layer.gate, layer.up, layer.down) if stack]
    for expert in ids.unique().tolist():
        parts = [part for stack in stacks if 0 <= expert < len(stack) and (part := stack[expert])]
        if len(parts) < len(stacks):
            continue
        sizes = [part.out_features for part in parts]
        own = [None] * len(parts) if layer.biases is None else layer.biases[expert].split(sizes)
        *inner, down = (
            partial(linear, weight=part, bias=bias, activations=activations)
            for part, bias in zip(parts, own, strict=True)
        )
        tokens, places = torch.where(ids == expert)
        with torch.enable_grad():
            rows, shares = (
                t.detach().requires_grad_() for t in (x[tokens], weights[tokens, places])
            )
            out = down(activate(layer.nonlinearity, *(f(rows) for f in inner[::-1])))
            weighted = (out * shares[:, None]).to(x.dtype)
        of_rows, of_weights[tokens, places] = torch.autograd.grad(
            weighted, (rows, shares), grad[tokens]
        )
        of_x.index_add_(0, tokens, of_rows)
    return of_x, of_weights, None, *[None] * len(layer.arguments())


torch.library.register_autograd("lowbit::linear", _linear, setup_context=_keep_weight_and_bias)
torch.library.register_autograd(
    "lowbit::linear_grad_input", _linear_grad_input, setup_context=_keep_weight
)
torch.library.register_autograd("lowbit::moe", _moe, setup_context=_keep_routes)
