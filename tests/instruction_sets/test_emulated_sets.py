"""Each emulated instruction set against this machine's generic path."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from tests.instruction_sets.arguments import (
    CACHE_TYPES,
    assert_nearly_equal,
    assert_same_product,
    assert_same_recurrence,
    heads,
    pages,
    rows,
    sequences,
    weight_arguments,
)
from tests.support import recurrence
from tests.support.attention import make_batch
from tests.support.weights import SCHEMES, integers
from vllm_plugin_lowbit import kernels
from vllm_plugin_lowbit.kernels.nonlinearities import NONLINEARITIES, activate
from vllm_plugin_lowbit.step_plan.program import SLACK, Op
from vllm_plugin_lowbit.weight import Grid

pytestmark = pytest.mark.slow
every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
ROW_FUNCTIONS = {
    Op.COPY: torch.clone,
    Op.SILU: functional.silu,
    Op.GELU: functional.gelu,
    Op.GELU_TANH: lambda x: functional.gelu(x, approximate="tanh"),
    Op.LARGEST: torch.max,
    Op.LESS: lambda a, b: (a < b).float(),
    Op.AT_MOST: lambda a, b: (a <= b).float(),
    Op.KEEP: lambda a, b: a * (b != 0),
}


@pytest.mark.parametrize("activations", ["auto", "float"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_linear_in_every_tile_shape(run_kernel, scheme, activations):
    """So many tokens make every set unpack the weight, with the last of them in a short tile."""
    weight, x = SCHEMES[scheme](21, 328), torch.randn(97 if activations == "auto" else 25, 328)
    x[::2, 77] = 40  # An outlier.
    whole = assert_same_product(run_kernel, weight, x, activations)
    for tokens in range(1, 9) if scheme in ("int4", "int8", "bf16") else (1, 7):
        part = assert_same_product(run_kernel, weight, x[:tokens], activations)
        assert torch.equal(part, whole[:tokens])


@pytest.mark.parametrize("bits", [4, 7, 8])
@pytest.mark.parametrize("largest", [True, False])
def test_extreme_codes(run_kernel, bits, largest):
    top = (1 << bits) - 1
    codes = torch.full((16, 256), top * largest, dtype=torch.uint8)
    zeros = Grid(torch.full((16, 2), top * (not largest), dtype=torch.uint8), 1, 128)
    weight = replace(integers(16, 256, bits, 128), codes=codes, zero=zeros)
    assert_same_product(run_kernel, weight, torch.tensor([[1.0], [-1.0]]).repeat(1, 256))


@every_dtype
def test_conversions(run_kernel, dtype):
    weight = integers(37, 203)
    assert_same_product(run_kernel, weight, torch.randn(3, 203).to(dtype))
    packed, out = kernels.pack(weight), torch.zeros(37, 203, dtype=dtype)
    run_kernel("dequantize", *weight_arguments(packed), *rows(out))
    assert torch.equal(out, kernels.dequantize(packed, dtype))


@pytest.mark.parametrize("dtype", CACHE_TYPES)
def test_attention(run_kernel, dtype):
    types = {"dtype": dtype} if dtype.itemsize > 1 else {"cache_dtype": dtype}
    batch, spans = make_batch([150, 70], size=80, **types), [(120, 150), (69, 70)]
    options = {"scale": 0.2, "soft_cap": 5.0, "window": 90}
    options |= {"alibi_slopes": torch.rand(4) / 10, "sinks": torch.randn(4)}
    query = torch.cat([each[a:b] for each, (a, b) in zip(batch.queries, spans, strict=True)])
    out, cache = torch.zeros_like(query), batch.cache
    operands = *heads(query), *heads(out), *sequences(batch, spans), 4, *pages(cache, 80, 80)
    run_kernel("attention", *operands, *options.values())
    assert_nearly_equal(out, batch.run(spans, **options))


@pytest.mark.parametrize("op", Op, ids=lambda op: op.name)
def test_row_operations(run_kernel, op):
    count = 37
    left, right, out = torch.randn(3, count + SLACK).mul(3).unbind()
    function = ROW_FUNCTIONS.get(op) or getattr(torch, op.name.lower())
    operands = (left, right) if Op.ADD <= op <= Op.KEEP else (left,)
    expected = function(*(operand[:count] for operand in operands)).view(-1)
    run_kernel("row", int(op), count, left, right, out)
    torch.testing.assert_close(out[: len(expected)], expected, equal_nan=True)


@pytest.mark.parametrize("rule", recurrence.RULES)
def test_recurrences(run_kernel, rule):
    assert_same_recurrence(run_kernel, rule)


@pytest.mark.parametrize("name", NONLINEARITIES)
def test_activations(run_kernel, name):
    gate, up = torch.randn(2, 48).mul(5).unbind()
    expected = activate(name, up, gate)
    run_kernel("activate", 48, gate, up, name)
    torch.testing.assert_close(up, expected, rtol=1e-5, atol=2e-5)


def test_exponentials_and_the_adapters_product(run_kernel):
    x, out, matrix = torch.randn(37), torch.zeros(37), torch.randn(5, 37).half()
    run_kernel("exponentiate", 37, x, out, 5.0)
    torch.testing.assert_close(out, (x - 5).exp())
    run_kernel("plain", 5, x, out, *rows(matrix))
    torch.testing.assert_close(out[:5], matrix.float() @ x)
