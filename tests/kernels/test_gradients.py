import pytest
import torch

from tests.support.experts import FUNCTIONS, HIDDEN, by_loop, expert, routes, stacks_of
from tests.support.weights import SCHEMES, integers
from vllm_plugin_lowbit import kernels


@pytest.mark.parametrize("name", SCHEMES)
def test_the_gradient_over_several_blocks_of_rows_columns_and_tokens(name):
    weight, grad = SCHEMES[name](150, 640), torch.randn(150, 263).T
    packed = kernels.pack(weight)
    result = torch.ops.lowbit.linear_grad_input(grad, *packed)
    exact = grad.double() @ weight.dequantize(torch.float64)
    assert (result - exact).abs().max() < 2e-6 * exact.abs().max()
    assert torch.equal(result[5:8], torch.ops.lowbit.linear_grad_input(grad[5:8], *packed))


def test_inputs_that_a_slice_leaves_out_get_no_gradient():
    weight, grad = integers(20, 128, shuffled=True).slice_columns(32, 96), torch.randn(3, 20)
    result = torch.ops.lowbit.linear_grad_input(grad, *kernels.pack(weight))
    torch.testing.assert_close(result, grad @ weight.dequantize(), rtol=1e-5, atol=1e-4)


def test_a_bias_and_a_second_derivative():
    with torch.inference_mode():
        packed = kernels.pack(integers(20, 64))
    dense, outcomes = kernels.dequantize(packed), []
    x, bias = torch.randn(3, 64, requires_grad=True), torch.randn(20, requires_grad=True)
    for out in (kernels.linear(x, packed, bias, activations="float"), x @ dense.T + bias):
        (slope,) = torch.autograd.grad(out.square().mean(), x, create_graph=True)
        outcomes.append(torch.autograd.grad(slope.square().mean(), (x, bias)))
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("gated", [True, False])
def test_frozen_experts_pass_gradients_to_inputs_and_routing_weights(name, gated):
    experts = [expert(integers), None, expert(SCHEMES["e4m3-block"]), expert(integers)]
    (gate, up, down), (weights, ids) = stacks_of(experts), routes(9, 4, 2)
    ids[0, 0] = -1
    leaves = torch.randn(9, HIDDEN).div(8).requires_grad_(), weights.requires_grad_()
    options = {"nonlinearity": name, "activations": "float"}
    out = kernels.moe(leaves[0], gate if gated else None, up, down, weights, ids, **options)
    expected = by_loop(leaves[0], experts, weights, ids, FUNCTIONS[name], gated)
    grad = torch.randn(9, HIDDEN)
    pairs = (torch.autograd.grad(each, leaves, grad.to(each.dtype)) for each in (out, expected))
    for ours, theirs in zip(*pairs, strict=True):
        assert (ours - theirs).abs().max() < 1e-5 * theirs.abs().max()
