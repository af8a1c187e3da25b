import pytest
import torch

from tests.support.experts import (
    FUNCTIONS,
    HIDDEN,
    INT4_SHAPES,
    assert_close,
    assert_dequantizes_int4,
    assert_runs_gpt_oss,
    by_loop,
    expert,
    routes,
    stacks_of,
)
from tests.support.weights import SCHEMES, integers
from vllm_plugin_lowbit import kernels

pytestmark = pytest.mark.usefixtures("isa")


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme(scheme):
    experts, x = [expert(SCHEMES[scheme]) for _ in range(4)], torch.randn(21, HIDDEN)
    weights, ids = routes(21, 3, 2)  # The last expert gets no tokens.
    out = kernels.moe(x, *stacks_of(experts), weights, ids, activations="float")
    assert_close(out, by_loop(x, experts, weights, ids), 2e-5)
    # Inputs are rounded as a dense layer's are, but for a sum that differs in its last bit.
    rounded = 0
    for index, projections in enumerate(experts):
        gate, up, down = map(kernels.pack, projections)
        inner = torch.nn.functional.silu(kernels.linear(x, gate)) * kernels.linear(x, up)
        rounded += (weights * (ids == index)).sum(1, keepdim=True) * kernels.linear(inner, down)
    assert_close(kernels.moe(x, *stacks_of(experts), weights, ids), rounded, 0.01)


@pytest.mark.parametrize("nonlinearity", FUNCTIONS)
@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("magnitude", [0.05, 30])
def test_nonlinearities(nonlinearity, gated, magnitude):
    experts, x = [expert(integers) for _ in range(2)], torch.randn(5, HIDDEN) * magnitude
    gate, up, down = stacks_of(experts)
    weights, ids = routes(5, 2, 2)
    options = {"nonlinearity": nonlinearity, "activations": "float"}
    out = kernels.moe(x, gate if gated else None, up, down, weights, ids, **options)
    assert_close(out, by_loop(x, experts, weights, ids, FUNCTIONS[nonlinearity], gated), 2e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tokens", [0, 1, 120])
def test_384_experts_of_which_8_are_chosen(dtype, tokens):
    experts = [expert(integers) for _ in range(7)] * 55
    x, (weights, ids) = torch.randn(tokens, HIDDEN).div(8).to(dtype), routes(tokens, 384, 8)
    packed = [[kernels.pack(weight) for weight in e] for e in experts[:7]] * 55
    stacks = [kernels.stack(projection[:384]) for projection in zip(*packed, strict=True)]
    out = kernels.moe(x, *stacks, weights, ids.int(), activations="float")
    assert out.dtype == dtype
    assert_close(out, by_loop(x, experts[:7], weights, ids % 7), 2e-5 + torch.finfo(dtype).eps)


def test_mixed_schemes_absent_experts_and_padding():
    makers = [SCHEMES[name] for name in ("int4-g64-act-order", "e4m3-block", "int3")]
    mixed = tuple(expert(make)[index] for index, make in enumerate(makers))
    experts, x = [mixed, None, expert(SCHEMES["bf16"])], torch.randn(9, HIDDEN)
    weights, ids = routes(9, 4, 2)
    out = kernels.moe(x, *stacks_of(experts), weights, ids - 1, activations="float")
    assert_close(out, by_loop(x, experts, weights, ids - 1), 2e-5)


def test_a_row_has_the_same_bits_in_any_batch(set_threads):
    stacks, x = stacks_of([expert(integers) for _ in range(4)]), torch.randn(1100, HIDDEN)
    weights, ids = routes(1100, 4, 3)  # More routes to an expert than one wave takes.
    expected = kernels.moe(x, *stacks, weights, ids)
    set_threads(3)
    for rows in (slice(0, 1), slice(5, 30), slice(1090, None)):
        assert torch.equal(kernels.moe(x[rows], *stacks, weights[rows], ids[rows]), expected[rows])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["zeros", "no zeros", "signed"])
@pytest.mark.parametrize(("rows", "columns", "groups"), INT4_SHAPES)
def test_dequant_int4(dtype, kind, rows, columns, groups):
    assert_dequantizes_int4(dtype, kind, rows, columns, groups)


def test_biases_and_the_clamped_activation():
    assert_runs_gpt_oss(SCHEMES["mxfp4"])


@pytest.mark.parametrize("shape", [(1, 304), (2, 303), (2, 0), (608,)])
def test_misshapen_biases_are_refused(shape):
    stacks = stacks_of([expert(integers)] * 2)
    with pytest.raises(RuntimeError, match="biases must have"):
        kernels.moe(torch.randn(1, HIDDEN), *stacks, *routes(1, 2, 2), biases=torch.ones(shape))
