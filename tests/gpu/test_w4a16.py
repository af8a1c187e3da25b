from dataclasses import replace

import pytest
import torch

from tests.gpu.checks import (
    AFTER_CUDA,
    HALVES,
    TRITON,
    W4A16,
    assert_product,
    assert_within_rounding,
)
from tests.support.weights import GPU_SCHEMES, integers
from vllm_plugin_lowbit import QuantizedWeight, kernels
from vllm_plugin_lowbit.kernels.gpu import tiling
from vllm_plugin_lowbit.weight import Grid

pytestmark = pytest.mark.usefixtures("_with_library")
both_dtypes = pytest.mark.parametrize("dtype", HALVES)
INT4 = [name for name in GPU_SCHEMES if name.startswith("int4") and name[-3:] not in ("g16", "g24")]


@pytest.fixture
def set_splits(monkeypatch):
    return lambda count: monkeypatch.setattr(tiling, "split_count", lambda *_: count)


@both_dtypes
@pytest.mark.parametrize("scheme", ["int4", "int4-g128-symmetric", "int4-minimums"])
@pytest.mark.parametrize("tokens", [3, 16, 27, 70])
def test_every_compiled_kernel_refills_its_pipeline(dtype, scheme, tokens, device):
    x, bias = torch.randn(tokens, 768).to(dtype), torch.randn(36).to(dtype)
    assert_product(x, GPU_SCHEMES[scheme](36, 768), device, W4A16, bias)


@pytest.mark.parametrize("scheme", INT4)
def test_every_scheme_over_several_blocks(scheme, device):
    x = torch.randn(5, 600).bfloat16()
    assert_product(x, GPU_SCHEMES[scheme](165, 600), device, W4A16, torch.randn(165))


@pytest.mark.parametrize("rows", [1, 8, 37, 96])
@pytest.mark.parametrize("tokens", [0, 1, 65])
def test_three_groups_and_awkward_sizes(rows, tokens, device):
    assert_product(torch.randn(tokens, 192).half(), integers(rows, 192, group=64), device, W4A16)


@pytest.mark.parametrize("scheme", ["int4", "int4-g64-act-order", "int4-g128-minimums"])
def test_random_slices(scheme, device):
    whole = GPU_SCHEMES[scheme](150, 700)
    for _ in range(4):
        top, bottom = sorted(torch.randperm(151)[:2].tolist())
        left, right = sorted(torch.randperm(701)[:2].tolist())
        part = whole.slice_rows(top, bottom).slice_columns(left, right)
        assert_product(torch.randn(2, part.in_features).half(), part, device, W4A16)


@pytest.mark.parametrize(
    "splits", [2, 3, 7, 9]
)  # Of 7 stages, so the last leaves some blocks none.
def test_split_columns_give_the_same_bits_each_time(splits, set_splits, device):
    set_splits(splits)
    weight, x, bias = integers(37, 896), torch.randn(9, 896).half(), torch.randn(37).half()
    arguments = (x.to(device), kernels.pack(weight, device), bias.to(device))
    first = kernels.linear(*arguments)
    assert_within_rounding(first, x, weight, bias, W4A16)
    assert torch.equal(kernels.linear(*arguments), first)


@both_dtypes
def test_every_code_and_zero_point_is_exact(dtype, device):
    points = torch.tensor([*range(17), 127, 128], dtype=torch.uint8)[:, None]
    codes = torch.arange(32, dtype=torch.uint8).remainder(16).expand(19, 32)
    weight = QuantizedWeight(codes, 4, zero=Grid(points, 1, 32))
    out = kernels.linear(torch.eye(32, dtype=dtype, device=device), kernels.pack(weight, device))
    assert torch.equal(out.cpu().T, weight.dequantize(dtype))


@pytest.mark.parametrize("zero", [129, -3, Grid(torch.full((8, 2), 200, dtype=torch.uint8), 1, 32)])
def test_a_zero_point_that_bf16_cannot_carry_goes_elsewhere(zero, device):
    weight = replace(integers(8, 64), zero=zero)
    assert_product(torch.randn(2, 64).bfloat16(), weight, device, TRITON)


def test_fp16_scales_are_not_rounded_to_bf16(device):
    scales = Grid(torch.tensor([[1 + 2**-10, 1]], dtype=torch.float16), 1, 32)
    weight = QuantizedWeight(torch.ones(1, 64, dtype=torch.uint8), 4, scales=(scales,))
    x = torch.tensor([[1.0, -1.0]]).repeat_interleave(32, 1).bfloat16()
    assert kernels.linear(x.to(device), kernels.pack(weight, device)).item() == 32 * 2**-10


@pytest.mark.parametrize("splits", [1, 2])
def test_partial_sums_may_pass_the_range_of_fp16(splits, set_splits, device):
    set_splits(splits)
    codes = torch.tensor([[9, 7]], dtype=torch.uint8).repeat_interleave(128, 1)
    weight = QuantizedWeight(codes, 4, scales=(Grid(torch.ones(1, 4).half(), 1, 64),), zero=8)
    x = torch.full((2, 256), 30000, dtype=torch.float16, device=device)
    out = kernels.linear(x, kernels.pack(weight, device), torch.ones(1, device=device))
    assert out.tolist() == [[1], [1]]


def test_views_that_are_not_aligned_and_neighbours_that_are_not_finite(device):
    weight = integers(20, 72)
    packed = kernels.pack(weight, device)
    for pitch, start in [(80, 0), (80, 8), (80, 3), (75, 0)]:
        x = torch.full((3, pitch), torch.nan, dtype=torch.float16, device=device)[:, start:][:, :72]
        x.copy_(torch.randn(3, 72))
        assert_within_rounding(kernels.linear(x, packed), x, weight, None, W4A16)


def test_an_input_that_is_not_finite_shows_in_its_own_row_only(device):
    x = torch.randn(3, 64).half()
    x[1, 40] = torch.inf
    out = kernels.linear(x.to(device), kernels.pack(integers(20, 64), device))
    assert out.isfinite().sum(1).tolist() == [20, 0, 20]


@both_dtypes
@pytest.mark.parametrize("scheme", ["int4-minimums", "int4-g64-act-order"])
def test_many_tokens_go_to_cublas(dtype, scheme, device):
    x, bias = torch.randn(tiling.CUBLAS_TOKENS, 200).to(dtype), torch.randn(37).to(dtype)
    assert_product(x, GPU_SCHEMES[scheme](37, 200), device, AFTER_CUDA, bias)


@pytest.mark.hardware
@pytest.mark.parametrize("tokens", [1, 16, 200])
@pytest.mark.parametrize("shape", [(6144, 4096), (1024, 14336)])
def test_real_sizes(tokens, shape, device):
    assert_product(
        torch.randn(tokens, shape[1]).bfloat16(), integers(*shape, group=128), device, W4A16
    )
