from dataclasses import replace

import pytest
import torch

from tests.support.weights import SCHEMES, integers, two_levels, vectors
from vllm_plugin_lowbit import QuantizedWeight, kernels
from vllm_plugin_lowbit.kernels.dense import fused_linear
from vllm_plugin_lowbit.kernels.packed import join
from vllm_plugin_lowbit.weight import Grid

pytestmark = pytest.mark.usefixtures("isa")
every_scheme = pytest.mark.parametrize("scheme", SCHEMES)
both_modes = pytest.mark.parametrize("activations", ["auto", "float"])
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def assert_product(x, weight, bias=None, activations="float", rounds_inputs=False):
    """Every element, against float64, within what rounding can explain."""
    out = kernels.linear(x, kernels.pack(weight), bias, activations=activations)
    dense, exact = weight.dequantize(torch.float64), x.double()
    expected = exact @ dense.T + (0 if bias is None else bias.double())
    allowed = (
        2e-6 * (exact.abs() @ dense.abs().T) + torch.finfo(x.dtype).eps * expected.abs() + 1e-7
    )
    if rounds_inputs:
        half_step = exact.abs().amax(-1, keepdim=True) / 254
        allowed = allowed + 4 * half_step * dense.norm(dim=1)  # About seven standard deviations.
    assert out.dtype == x.dtype
    assert out.shape == expected.shape
    assert ((out.double() - expected).abs() <= allowed).all()


def unroundable_inputs(tokens, columns):
    """Three values, which int8 holds exactly however the columns are grouped."""
    return torch.randint(-1, 2, (tokens, columns)) * (torch.rand(tokens, 1) + 0.5)


@every_scheme
@both_modes
def test_every_tile_shape_is_exact(scheme, activations):
    weight = SCHEMES[scheme](85, 600)
    for tokens in (*range(1, 10), 13, 33, 300):
        assert_product(unroundable_inputs(tokens, 600), weight, torch.randn(85), activations)


@every_scheme
@pytest.mark.parametrize("dtype", DTYPES)
def test_ordinary_inputs(scheme, dtype):
    weight, x, bias = SCHEMES[scheme](37, 200), torch.randn(11, 200).to(dtype), torch.randn(37)
    assert_product(x, weight, bias.to(dtype))
    assert_product(x, weight, bias, "auto", rounds_inputs=weight.bits is not None)


@both_modes
@pytest.mark.parametrize("rows", [8, 37, 96])
@pytest.mark.parametrize("tokens", [0, 1, 65])
def test_three_groups_and_awkward_sizes(rows, tokens, activations):
    weight = integers(rows, 192, group=64)
    assert_product(unroundable_inputs(tokens, 192), weight, None, activations)


@every_scheme
@both_modes
def test_random_slices(scheme, activations):
    whole = SCHEMES[scheme](150, 700)
    for _ in range(6):
        top, bottom = sorted(torch.randperm(151)[:2].tolist())
        left, right = sorted(torch.randperm(701)[:2].tolist())
        part = whole.slice_rows(top, bottom).slice_columns(left, right)
        assert_product(unroundable_inputs(3, part.in_features), part, None, activations)


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("tokens", [1, 130])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("largest", [True, False])
def test_extreme_codes_do_not_overflow_narrow_sums(bits, tokens, sign, largest):
    top = (1 << bits) - 1
    codes = torch.full((16, 256), top * largest, dtype=torch.uint8)
    zeros = Grid(torch.full((16, 2), top * (not largest), dtype=torch.uint8), 1, 128)
    weight = replace(integers(16, 256, bits, 128), codes=codes, zero=zeros)
    assert_product(torch.full((tokens, 256), float(sign)), weight, None, "auto")


@pytest.mark.parametrize("bits", [2, 4, 5, 6])
@pytest.mark.parametrize("tokens", [1, 7, 40])
def test_extreme_codes_do_not_overflow_integer_scales(bits, tokens):
    weight = two_levels(16, 512, bits, inner=(-128, 128))
    weight = replace(weight, codes=torch.full_like(weight.codes, (1 << bits) - 1))
    assert_product(
        torch.tensor([1.0, -1.0]).repeat(20)[:tokens, None].repeat(1, 512), weight, None, "auto"
    )


@pytest.mark.parametrize(("count", "width"), [(256, 8), (512, 8), (1024, 8), (256, 4), (512, 4)])
def test_codebooks_small_enough_for_byte_permutes(count, width):
    weight = vectors(85, 600, count, width, 32, 15, magnitudes=32 // width)
    for tokens in (1, 33):
        assert_product(unroundable_inputs(tokens, 600), weight, None, "auto")


@both_modes
def test_partial_sums_may_pass_the_range_of_fp16(activations):
    codes = torch.full((4, 256), 9, dtype=torch.uint8)
    codes[:, 128:] = 7
    weight = QuantizedWeight(codes, 4, scales=(Grid(torch.ones(4, 4).half(), 1, 64),), zero=8)
    x = torch.full((2, 256), 30000, dtype=torch.float16)
    out = kernels.linear(x, kernels.pack(weight), torch.ones(4), activations=activations)
    assert (out.float() - 1).abs().max() <= 0.25  # One fp32 step of the 3.8 million on the way.


@every_scheme
@both_modes
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(scheme, activations, set_threads):
    packed, x = kernels.pack(SCHEMES[scheme](150, 520)), torch.randn(300, 520)
    expected = kernels.linear(x, packed, activations=activations)
    for threads, size in [(1, 1), (3, 2), (2, 4), (5, 7), (1, 19), (4, 70)]:
        set_threads(threads)
        parts = [
            kernels.linear(rows, packed, activations=activations) for rows in x[:70].split(size)
        ]
        assert torch.equal(torch.cat(parts), expected[:70])


@every_scheme
def test_one_token_has_the_same_bits_in_one_stream_or_several(scheme, set_one_stream):
    packed, x = kernels.pack(SCHEMES[scheme](150, 520)), torch.randn(2, 520)
    expected = kernels.linear(x, packed)[:1]
    for one_stream in (False, True):
        set_one_stream(one_stream)
        assert torch.equal(kernels.linear(x[:1], packed), expected)


def test_any_shape_and_strides():
    packed, x = kernels.pack(integers(20, 64)), torch.randn(3, 5, 128)
    for view in (
        x[..., ::2],
        x[..., :64],
        x[0, 0, 64:],
        x[..., 64:].transpose(0, 1),
        x[:0, :, :64],
    ):
        flat = kernels.linear(view.reshape(-1, 64).contiguous(), packed)
        assert torch.equal(kernels.linear(view, packed), flat.view(*view.shape[:-1], 20))


@both_modes
@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_an_input_that_is_not_finite_shows_in_its_own_row_only(activations, poison):
    x = torch.randn(3, 64)
    x[1, 40] = poison
    finite = kernels.linear(x, kernels.pack(integers(20, 64)), activations=activations).isfinite()
    assert finite.sum(1).tolist() == [20, 0, 20]


def test_zero_and_subnormal_inputs_give_zero():
    x = torch.tensor([[0.0], [1e-42]]).repeat(1, 64)
    assert kernels.linear(x, kernels.pack(integers(20, 64))).abs().max() < 1e-36


def test_parts_that_agree_are_joined():
    weights = [integers(32, 64), integers(20, 64), integers(16, 64), integers(16, 64, bits=8)]
    weights += [integers(16, 64, shuffled=True) for _ in range(2)]
    parts = join([kernels.pack(weight) for weight in weights])
    assert [part.out_features for part in parts] == [52, 16, 16, 16, 16]
    x, bias = torch.randn(3, 64), torch.randn(116)
    expected = x @ torch.cat([weight.dequantize() for weight in weights]).T + bias
    torch.testing.assert_close(fused_linear(x, parts, bias, "float"), expected)
