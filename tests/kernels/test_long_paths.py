"""The least work that takes several blocks or waves. tests/sanitizers runs this file too."""

import pytest
import torch

from tests.support.attention import make_batch
from tests.support.experts import assert_close, by_loop, routes, stacks_of
from tests.support.latent import best_keys, make_layer
from tests.support.weights import SCHEMES, integers
from vllm_plugin_lowbit import kernels
from vllm_plugin_lowbit.kernels import latent


@pytest.fixture(autouse=True)
def _several_threads(set_threads, isa):
    set_threads(3)


@pytest.mark.parametrize("activations", ["auto", "float"])
def test_a_product_with_outliers(activations):
    weight, x = SCHEMES["int4-minimums"](69, 296), torch.randn(291, 296)
    x[::2, 77], x[::3, 280:296] = 900, -400  # More in one slab than it keeps.
    packed = kernels.pack(weight)
    whole = kernels.linear(x, packed, activations=activations)
    assert_close(whole, x @ weight.dequantize().T, 0.05)
    for count in (1, 9):
        assert torch.equal(
            kernels.linear(x[:count], packed, activations=activations), whole[:count]
        )


def test_the_transposed_product():
    weight, grad = integers(133, 264), torch.randn(100, 133)
    result = torch.ops.lowbit.linear_grad_input(grad, *kernels.pack(weight))
    assert_close(result, grad @ weight.dequantize(), 1e-5)


@pytest.mark.parametrize(("tokens", "inner"), [(5, 200), (400, 32)])
def test_experts(tokens, inner):
    experts = [[integers(inner, 32), integers(inner, 32), integers(32, inner)] for _ in range(3)]
    x, (weights, ids) = torch.randn(tokens, 32), routes(tokens, 3, 2)
    out = kernels.moe(x, *stacks_of(experts), weights, ids)
    assert_close(out, by_loop(x, experts, weights, ids), 0.1)


def test_latent_attention():
    layer, spans = make_layer([140, 9], 1), [(0, 140), (8, 9)]
    assert_close(layer.run(spans, (110, 135), activations="float"), layer.expected(spans), 1e-4)


def test_the_indexer_and_attention_to_its_choice():
    index, spans = make_batch([600], 2, 1, 8, latent=True), [(590, 600)]
    query, weights = index.queries[0][590:], torch.rand(10, 2)
    chosen = latent.choose_keys(query, weights, index.cache, index.sequences(spans), 40)
    assert torch.equal(chosen, best_keys(query, weights, index.keys[0][:, 0], 40))
    layer = make_layer([600], 1)
    found = layer.run(spans, chosen=chosen, activations="float")
    assert_close(found, layer.expected(spans, chosen=chosen), 1e-4)
