from dataclasses import replace

import pytest
import torch

from tests.gpu.checks import (
    CUTLASS,
    HALVES,
    SCALED_MM,
    TRITON,
    assert_product,
    assert_within_rounding,
)
from tests.support.weights import GPU_SCHEMES
from vllm_plugin_lowbit import kernels

blocks = GPU_SCHEMES["e4m3-block"]
both_dtypes = pytest.mark.parametrize("dtype", HALVES)


@pytest.fixture
def _hopper(gpu, _with_library):
    if gpu.capability != 90:
        pytest.skip("the CUTLASS kernel is for sm_90")


@pytest.fixture
def _fp8_cores(gpu):
    if gpu.capability < 89:
        pytest.skip("FP8 tensor cores need sm_89")


def unroundable(tokens, columns, dtype, group=128, start=0):
    """e4m3 holds these exactly, and each group of each token has a scale of its own."""
    groups = (torch.arange(columns) + start) // group
    sizes = 2.0 ** torch.randint(-3, 3, (tokens, int(groups[-1]) + 1))
    return (torch.randint(-2, 3, (tokens, columns)) * sizes[:, groups]).to(dtype)


@pytest.mark.usefixtures("_hopper")
class TestBlocks:
    @both_dtypes
    @pytest.mark.parametrize("tokens", [1, 3, 4, 64, 65, 129])
    def test_a_square_weight_is_not_transposed(self, dtype, tokens, device):
        x = unroundable(tokens, 256, dtype)
        assert_product(x, blocks(256, 256), device, CUTLASS, activations="auto")

    @pytest.mark.parametrize("shape", [(576, 256), (130, 192), (7, 21), (384, 128)])
    @pytest.mark.parametrize("tokens", [1, 70])
    def test_ragged_sizes(self, shape, tokens, device):
        x, bias = unroundable(tokens, shape[1], torch.bfloat16), torch.randn(shape[0]).bfloat16()
        assert_product(x, blocks(*shape), device, CUTLASS, bias, "auto")

    @pytest.mark.parametrize(("top", "left"), [(192, 0), (0, 192), (77, 5)])
    @pytest.mark.parametrize("tokens", [2, 66])
    def test_a_shard_that_starts_inside_a_block(self, top, left, tokens, device):
        shard = blocks(384, 384).slice_rows(top, 384).slice_columns(left, 384)
        x = unroundable(tokens, 384 - left, torch.float16, start=left)
        assert_product(x, shard, device, CUTLASS, activations="auto")

    def test_an_input_that_is_a_view(self, device):
        weight, x = blocks(128, 256), unroundable(3, 512, torch.bfloat16).to(device)[:, 128:384]
        out = kernels.linear(x, kernels.pack(weight, device))
        assert_within_rounding(out, x, weight, None, CUTLASS)

    @both_dtypes
    def test_activations_round_to_the_nearest_code(self, dtype, device):
        x = torch.randn(5, 200).to(dtype)
        x[1] = 0
        codes = torch.full((8, 256), 255, dtype=torch.uint8, device=device)
        scales = torch.full((2, 8), torch.nan, device=device)
        torch.ops.lowbit.cuda_quantize_blocks(codes, scales, x.to(device))
        groups = torch.nn.functional.pad(x.float(), (0, 56, 0, 3)).view(8, 2, 128)
        ranges = groups.abs().amax(2, keepdim=True).clamp(min=1e-30)
        expected = (groups * (torch.tensor(448.0) / ranges)).to(torch.float8_e4m3fn)
        assert torch.equal(codes.cpu(), expected.view(torch.uint8).view(8, 256))
        assert torch.equal(scales.cpu().T, ranges[..., 0] / 448)

    def test_cutlass_refuses_what_its_copy_engine_cannot_write(self, device):
        def zeros(*shape, dtype=torch.uint8):
            return torch.zeros(shape, dtype=dtype, device=device)

        x = (zeros(4, 128), zeros(1, 4, dtype=torch.float32))
        weight = (zeros(12, 128), zeros(1, 1, dtype=torch.float32))
        with pytest.raises(RuntimeError, match="CUTLASS"):
            torch.ops.lowbit.cuda_block_fp8(zeros(4, 12, dtype=torch.half), *x, *weight, False, 132)

    @pytest.mark.hardware
    @pytest.mark.parametrize("tokens", [1, 16, 1001])
    def test_real_sizes(self, tokens, device):
        x = unroundable(tokens, 7168, torch.bfloat16)
        assert_product(x, blocks(2112, 7168), device, CUTLASS, activations="auto")


@pytest.mark.usefixtures("_fp8_cores")
class TestRowScales:
    @both_dtypes
    @pytest.mark.parametrize("scheme", ["e4m3-channel", "e4m3-tensor"])
    @pytest.mark.parametrize(("tokens", "rows", "columns"), [(1, 64, 128), (19, 37, 2100)])
    def test_dynamic_activations(self, dtype, scheme, tokens, rows, columns, device):
        x, bias = unroundable(tokens, columns, dtype, columns), torch.randn(rows).to(dtype)
        assert_product(x, GPU_SCHEMES[scheme](rows, columns), device, SCALED_MM, bias, "auto")

    def test_the_static_scale_rounds_and_clips(self, device):
        weight = replace(GPU_SCHEMES["e4m3-tensor"](40, 200), input_scale=2**-8)
        x = torch.randn(5, 200).bfloat16()
        rounded = (x.float() * 2**8).clamp(-448, 448).to(torch.float8_e4m3fn).bfloat16() / 2**8
        out = kernels.linear(x.to(device), kernels.pack(weight, device))
        assert_within_rounding(out, rounded, weight, None, SCALED_MM)

    def test_e5m2_goes_to_triton(self, device):
        weight = replace(GPU_SCHEMES["e5m2-channel"](40, 200), input_scale=0.1)
        assert_product(torch.randn(5, 200).bfloat16(), weight, device, TRITON, activations="auto")


@pytest.mark.parametrize("scheme", ["e4m3-block", "e4m3-tensor"])
@pytest.mark.parametrize("input_scale", [None, 0.01])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_an_input_that_is_not_finite_shows_in_its_own_row_only(scheme, input_scale, poison, device):
    weight, x = replace(GPU_SCHEMES[scheme](32, 128), input_scale=input_scale), torch.randn(3, 128)
    x[1, 40], x[2] = poison, 0
    out = kernels.linear(x.half().to(device), kernels.pack(weight, device))
    assert out.isfinite().sum(1).tolist() == [32, 0, 32]


@pytest.mark.parametrize("scheme", ["e4m3-block", "e4m3-channel"])
def test_float_activations_are_not_rounded(scheme, device):
    assert_product(torch.randn(5, 200).half(), GPU_SCHEMES[scheme](40, 200), device, TRITON)
