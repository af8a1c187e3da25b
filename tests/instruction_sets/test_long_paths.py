"""Work that takes several blocks, waves and threads: on Arm, and under ThreadSanitizer."""

import pytest
import torch

from tests.instruction_sets.arguments import (
    assert_nearly_equal,
    assert_same_product,
    assert_same_recurrence,
    heads,
    pages,
    rows,
    sequences,
    weight_arguments,
)
from tests.support.attention import make_batch
from tests.support.experts import assert_close, routes, stacks_of
from tests.support.latent import make_layer
from tests.support.weights import SCHEMES, integers
from vllm_plugin_lowbit import kernels
from vllm_plugin_lowbit.kernels import latent

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("run_kernel", ["neon_dot", "races"], indirect=True, scope="module"),
]


def stored(*weights):
    return [part for weight in weights for part in weight_arguments(kernels.pack(weight))]


@pytest.mark.parametrize("activations", ["auto", "float"])
def test_a_product_of_several_blocks_with_outliers(run_kernel, activations):
    x = torch.randn(300, 296)
    x[::2, 77], x[::3, 290] = 900, -40
    assert_same_product(run_kernel, SCHEMES["int4-minimums"](69, 296), x, activations)


@pytest.mark.parametrize("tokens", [3, 100])
def test_the_transposed_product(run_kernel, tokens):
    weight, grad, out = integers(133, 296), torch.randn(tokens, 133), torch.zeros(tokens, 296)
    run_kernel("transposed", *stored(weight), *rows(grad), *rows(out), tokens)
    assert_nearly_equal(out, torch.ops.lowbit.linear_grad_input(grad, *kernels.pack(weight)))


@pytest.mark.parametrize(
    ("tokens", "inner"), [(5, 400), (400, 32)], ids=["handed over between threads", "two waves"]
)
def test_experts(run_kernel, tokens, inner):
    """With few tokens, whichever thread ends an expert's last task goes on to activate it."""
    experts = [[integers(inner, 32), integers(inner, 32), integers(32, inner)] for _ in range(3)]
    x, out, (weights, ids) = torch.randn(tokens, 32), torch.zeros(tokens, 32), routes(tokens, 3, 2)
    listed = []
    for number, expert in enumerate(experts):
        listed += [*stored(*expert), (weights * (ids == number)).sum(1)]
    run_kernel("experts", *rows(x), *rows(out), tokens, 32, *listed)
    # A sum that differs in its last bit may round an inner value the other way.
    assert_close(out, kernels.moe(x, *stacks_of(experts), weights, ids), 0.01)


def test_latent_attention_in_two_waves_and_expanded(run_kernel):
    made = []  # The keys of both heads, and then their values.

    def remembered(*shape):
        made.append(integers(*shape))
        return made[-1]

    layer, spans = make_layer([140, 9], 2, scheme=remembered), [(0, 140), (8, 9)]
    query, out = layer.query(spans), torch.zeros(141, 2, 20)
    attention = *heads(query), *heads(out), *sequences(layer.batch, spans), 2
    attention += *pages(layer.batch.cache, 80, 72, is_latent=True), layer.scale
    expanded = torch.tensor([[110, 135]] * 2, dtype=torch.int32)
    run_kernel("latent", *attention, 24, 20, expanded, *stored(*made[::2], *made[1::2]))
    assert_close(out, layer.expected(spans), 1e-4)


@pytest.mark.parametrize("rule", ["convolution", "state_space"])
def test_recurrences(run_kernel, rule):
    assert_same_recurrence(run_kernel, rule)


def test_the_indexer(run_kernel):
    batch, spans = make_batch([600, 3], 3, 1, 20, latent=True), [(590, 600), (0, 3)]
    for tensor in (*batch.queries, batch.cache):
        tensor.mul_(4).round_()  # Exact in fp32, so that no near tie can go either way.
    query = torch.cat([batch.queries[0][590:], batch.queries[1]])
    weights, chosen = torch.randint(1, 5, (13, 3)).float(), torch.zeros(13, 40)
    operands = *heads(query), *rows(weights), *sequences(batch, spans), *rows(chosen)
    run_kernel("indexer", *pages(batch.cache, 20, 1, is_latent=True), 3, 40, *operands)
    expected = latent.choose_keys(query, weights, batch.cache, batch.sequences(spans), 40)
    assert torch.equal(chosen, expected)
