"""Every element of a GPU's product, against float64."""

import pytest
import torch

from vllm_plugin_lowbit import kernels
from vllm_plugin_lowbit.kernels.gpu import table
from vllm_plugin_lowbit.kernels.gpu.device import gpu_of

W4A16, CUTLASS, SCALED_MM, TRITON = "CUDA W4A16", "CUTLASS block FP8", "torch._scaled_mm", "Triton"
AFTER_CUDA, AFTER_TRITON = (f"{way} dequantization and cuBLAS" for way in ("CUDA", "Triton"))
HALVES = [torch.float16, torch.bfloat16]


def skip_unless_supported(dtype, device):
    if dtype == torch.bfloat16 and gpu_of(device).capability < 80:
        pytest.skip("bf16 needs sm_80")


def assert_product(x, weight, device, kernel, bias=None, activations="float"):
    """`kernel` is the one that the table must choose."""
    skip_unless_supported(x.dtype, device)
    packed = kernels.pack(weight, device)
    case = table.Case(packed.data.device, packed.layout, x.dtype, activations == "auto")
    assert table.choose(case, len(x)).name == kernel
    moved_bias = None if bias is None else bias.to(device)
    out = kernels.linear(x.to(device), packed, moved_bias, activations=activations)
    assert_within_rounding(out, x, weight, bias, kernel)


def assert_within_rounding(out, x, weight, bias, kernel):
    dense, exact, eps = weight.dequantize(torch.float64), x.double().cpu(), torch.finfo(x.dtype).eps
    product = exact @ dense.T
    expected = product + (0 if bias is None else bias.double())
    allowed = 4e-6 * (exact.abs() @ dense.abs().T) + eps * expected.abs() + 1e-7
    if kernel != W4A16:  # The others round each weight, or sum FP8 products in about 14 bits.
        share = 5e-3 if kernel in (CUTLASS, SCALED_MM) else 2 * eps
        allowed += share * (exact.square() @ dense.square().T).sqrt() + eps * product.abs()
    assert (out.dtype, out.shape, out.is_contiguous()) == (x.dtype, expected.shape, True)
    assert ((out.cpu().double() - expected).abs() <= allowed).all()
