from unittest import mock

import pytest
import torch

from tests.gpu.checks import AFTER_CUDA, AFTER_TRITON, assert_within_rounding
from tests.support.weights import GPU_SCHEMES, integers
from vllm_plugin_lowbit import QuantizedWeight, kernels
from vllm_plugin_lowbit.kernels.gpu import tiling


@pytest.mark.usefixtures("_with_library")
@pytest.mark.parametrize(
    ("make", "kernel"),
    [
        (lambda: integers(150, 256, shuffled=True), AFTER_CUDA),
        (lambda: GPU_SCHEMES["e4m3-block"](256, 256).slice_rows(40, 190), AFTER_TRITON),
    ],
)
def test_a_large_weight_is_dequantized_a_few_rows_at_a_time(make, kernel, device, monkeypatch):
    monkeypatch.setattr(tiling, "DEQUANTIZED_AT_ONCE", 64 * 256)
    weight, x, bias = make(), torch.randn(256, 256).half(), torch.randn(150).half()
    packed, own = kernels.pack(weight, device), x.to(device).requires_grad_()
    with mock.patch.object(torch, "mm", wraps=torch.mm) as product:
        out = kernels.linear(own, packed, bias.to(device), activations="float")
        (grad,) = torch.autograd.grad(out, own, torch.ones_like(out))
    assert [call.args[1].numel() // 256 for call in product.call_args_list] == [64, 64, 22] * 2
    assert_within_rounding(out.detach(), x.detach(), weight, bias, kernel)
    expected = weight.dequantize().sum(0)
    assert (grad.cpu() - expected).abs().max() < 2e-3 * expected.abs().max()


def test_an_fp16_head_takes_bf16_inputs_of_any_size(device):
    values = torch.randn(40, 200).half()
    packed = kernels.pack(QuantizedWeight(values), device)
    x = (torch.randn(5, 200) * torch.tensor([1e-20, 1, 1e5, 1e20, 0])[:, None]).bfloat16()
    assert kernels.self_check(packed, torch.bfloat16) == {"cuBLAS in fp16"}
    out, expected = kernels.linear(x.to(device), packed).cpu(), x.double() @ values.double().T
    allowed = 2**-8 * expected.abs() + 1e-6 * expected.abs().amax(1, keepdim=True)
    assert ((out - expected).abs() <= allowed).all()
