"""A few huge inputs, as trained models have, must not cost the others their precision."""

from dataclasses import replace

import pytest
import torch

from tests.support.weights import SCHEMES, integers
from vllm_plugin_lowbit import kernels

pytestmark = pytest.mark.usefixtures("isa")
ROUNDING_SCHEMES = [
    name for name, make in SCHEMES.items() if make(1, 32).bits and name != "float-table"
]
COLUMNS = 1100


def with_outliers(tokens, sizes):
    """Each token has its own columns."""
    x = torch.randn(tokens, COLUMNS)
    columns = torch.rand(tokens, COLUMNS).argsort()[:, : len(sizes)]
    return x.scatter(1, columns, torch.tensor(sizes).expand(tokens, -1))


def errors(x, weight):
    """Of each token, as a share of what ordinary inputs alone would add up to."""
    dense = weight.dequantize(torch.float64)
    out = kernels.linear(x, kernels.pack(weight))
    return (out - x.double() @ dense.T).norm(dim=1) / dense.norm()


@pytest.mark.parametrize("scheme", ROUNDING_SCHEMES)
def test_outliers_leave_the_error_as_it_is_without_them(scheme):
    weight = SCHEMES[scheme](85, COLUMNS)
    usual = errors(torch.randn(300, COLUMNS), weight).max()
    # The largest hides the others from a single look at the mean square.
    assert errors(with_outliers(300, [-2000.0, 150.0, 40.0, -25.0]), weight).max() < 1.5 * usual


@pytest.mark.parametrize("scheme", ROUNDING_SCHEMES)
def test_the_bits_are_the_same_in_any_batch(scheme, set_one_stream):
    packed = kernels.pack(SCHEMES[scheme](150, COLUMNS))
    x = with_outliers(300, [900.0, -60.0, 30.0, 20.0, -20.0])
    x[::3] = torch.randn(100, COLUMNS)
    expected = kernels.linear(x, packed)[:42]
    for size, one_stream in [(1, False), (1, True), (2, False), (7, False), (21, False)]:
        set_one_stream(one_stream)
        parts = [kernels.linear(rows, packed) for rows in x[:42].split(size)]
        assert torch.equal(torch.cat(parts), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_of_too_many_in_one_place_the_largest_are_kept(dtype):
    weight, x = integers(32, 4096, group=128), torch.randn(5, 4096)
    x[:, 300:320] = torch.tensor([20.0] * 8 + [5000.0] * 12)
    # Weights of zero there keep the result small enough for 16 bits to show the error.
    zeros = torch.full_like(weight.codes[:, 300:320], 8)
    codes = weight.codes.slice_scatter(zeros, 1, 300, 320)
    assert errors(x.to(dtype), replace(weight, codes=codes, zero=8)).max() < 0.03
