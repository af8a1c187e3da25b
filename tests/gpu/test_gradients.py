import pytest
import torch

from tests.support.experts import HIDDEN, by_loop, expert, routes, stacks_of
from tests.support.weights import GPU_SCHEMES, integers
from vllm_plugin_lowbit import hf, kernels


@pytest.mark.parametrize("scheme", GPU_SCHEMES)
def test_the_gradient_has_the_bits_of_autograd_through_the_dequantized_weight(scheme, device, gpu):
    dtype = torch.bfloat16 if gpu.capability >= 80 else torch.float16
    weight = GPU_SCHEMES[scheme](37, 512)
    packed, dense = kernels.pack(weight, device), weight.dequantize().to(device, dtype)
    x = torch.randn(3, 11, 512).to(device, dtype).requires_grad_()
    grad = torch.randn(3, 11, 37).to(device, dtype)
    outs = kernels.linear(x, packed), x @ dense.T
    assert torch.equal(*(torch.autograd.grad(out, x, grad)[0] for out in outs))


def test_a_layer_under_autocast(device):
    layer = hf.PackedLinear(integers(37, 128), device=device)
    x = torch.randn(3, 128, device=device, requires_grad=True)
    with torch.autocast(device.type, torch.float16):
        out = layer(x)
    out.sum().backward()
    assert out.dtype == torch.float16
    torch.testing.assert_close(x.grad[0], layer.weight.sum(0), rtol=2e-3, atol=2e-2)


def test_frozen_experts_pass_gradients(device):
    experts, (weights, ids) = [expert(integers) for _ in range(3)], routes(5, 3, 2)
    x = torch.randn(5, HIDDEN).div(8).requires_grad_()
    out = kernels.moe(x.to(device), *stacks_of(experts, device), weights.to(device), ids.to(device))
    ours, expected = (
        torch.autograd.grad(each.sum(), x)[0] for each in (out, by_loop(x, experts, weights, ids))
    )
    assert (ours - expected).abs().max() < 1e-3 * expected.abs().max()
