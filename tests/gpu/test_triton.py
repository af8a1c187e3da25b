import pytest
import torch

from tests.gpu.checks import AFTER_TRITON, TRITON, assert_product, assert_within_rounding
from tests.support.weights import GPU_SCHEMES, integers
from vllm_plugin_lowbit import kernels
from vllm_plugin_lowbit.kernels.gpu import tiling

pytestmark = pytest.mark.usefixtures("_without_library")
SOME_SCHEMES = ["int3", "int4-g64-act-order", "nvfp4", "e4m3-block"]


@pytest.mark.parametrize("scheme", GPU_SCHEMES)
def test_every_scheme(scheme, device):
    dtype = torch.float32 if scheme == "fp16" else torch.float16
    x, bias = torch.randn(3, 300).to(dtype), torch.randn(85).to(dtype)
    assert_product(x, GPU_SCHEMES[scheme](85, 300), device, TRITON, bias)


@pytest.mark.parametrize("scheme", SOME_SCHEMES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_shard_and_several_tiles_of_tokens(scheme, dtype, device):
    shard = GPU_SCHEMES[scheme](150, 300).slice_rows(110, 147).slice_columns(70, 250)
    assert_product(torch.randn(67, shard.in_features).to(dtype), shard, device, TRITON)


@pytest.mark.parametrize("scheme", SOME_SCHEMES)
def test_many_tokens_go_to_cublas(scheme, device):
    shard = GPU_SCHEMES[scheme](150, 200).slice_rows(110, 147)
    x = torch.randn(tiling.CUBLAS_TOKENS, 200).half()
    assert_product(x, shard, device, AFTER_TRITON, torch.randn(37))


def test_split_columns_give_the_same_bits_each_time(device, gpu):
    weight, x, bias = integers(37, 1664, bits=8), torch.randn(9, 1664).half(), torch.randn(37)
    assert tiling.split_count(gpu, 1, 16, 1664) == 3
    arguments = (x.to(device), kernels.pack(weight, device), bias.to(device))
    first = kernels.linear(*arguments)
    assert_within_rounding(first, x, weight, bias, TRITON)
    assert torch.equal(kernels.linear(*arguments), first)


@pytest.mark.parametrize(("scheme", "dtype"), [("fp16", torch.half), ("bf16", torch.bfloat16)])
def test_plain_weights_go_straight_to_cublas(scheme, dtype, device):
    x, bias = torch.randn(2, 200).to(dtype), torch.randn(37).to(dtype)
    assert_product(x, GPU_SCHEMES[scheme](37, 200), device, "cuBLAS", bias)


def test_a_view_among_values_that_are_not_finite(device):
    weight = integers(20, 70)
    x = torch.full((3, 75), torch.nan, dtype=torch.float16, device=device)[:, 3:73]
    x.copy_(torch.randn(3, 70))
    assert_within_rounding(kernels.linear(x, kernels.pack(weight, device)), x, weight, None, TRITON)
