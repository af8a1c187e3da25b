"""Latent attention in both of its forms, and the choice of keys for its sparse one."""

import pytest
import torch

from tests.support.attention import make_batch
from tests.support.experts import assert_close
from tests.support.latent import best_keys, make_layer
from tests.support.weights import SCHEMES
from vllm_plugin_lowbit.kernels import latent
from vllm_plugin_lowbit.kernels.cpu.library import native

LENGTHS = [300, 1, 40, 131]
SPANS = [(70, 300), (0, 1), (40, 40), (130, 131)]
FORMS = pytest.mark.parametrize("expanded", [None, (100, 290)], ids=["absorbed", "expanded"])


@FORMS
@pytest.mark.parametrize("turned", [False, True])
def test_every_scheme(turned, expanded):
    for scheme in SCHEMES.values():
        layer = make_layer(LENGTHS, scheme=scheme, turned=turned)
        assert_close(layer.run(SPANS, expanded, activations="float"), layer.expected(SPANS), 1e-4)


@FORMS
@pytest.mark.parametrize("cache", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_deepseeks_sizes_with_each_cache(cache, expanded, isa):
    types = {"dtype": torch.bfloat16, "cache_dtype": cache}
    layer = make_layer(LENGTHS, 7, (128, 64, 128, 512), SCHEMES["e4m3-block"], **types)
    assert_close(layer.run(SPANS, expanded), layer.expected(SPANS), 0.005)


def test_a_window():
    layer = make_layer(LENGTHS)
    found = layer.run(SPANS, (0, 300), window=37, activations="float")
    assert_close(found, layer.expected(SPANS, window=37), 1e-4)


@FORMS
@pytest.mark.parametrize("turned", [False, True])
def test_no_batch_chunk_or_thread_changes_a_bit(turned, expanded, isa):
    layer, threads = make_layer(LENGTHS, 17, turned=turned), native.thread_count()
    whole = layer.run(SPANS, expanded)
    assert torch.equal(whole, layer.run(SPANS)) == (expanded is None)
    try:
        for count, (start, stop) in [
            (1, (70, 300)),
            (7, (99, 101)),
            (64, (200, 201)),
            (3, (250, 299)),
        ]:
            native.set_thread_count(count)
            assert torch.equal(layer.run([(start, stop)], expanded), whole[start - 70 : stop - 70])
    finally:
        native.set_thread_count(threads)


def choose(batch, weights, spans, count):
    parts = [
        (query[a:b], weight[a:b], keys[:b, 0])
        for query, weight, keys, (a, b) in zip(
            batch.queries, weights, batch.keys, spans, strict=False
        )
    ]
    operands = (torch.cat([part[index] for part in parts]) for index in (0, 1))
    found = latent.choose_keys(*operands, batch.cache, batch.sequences(spans), count)
    return found, torch.cat([best_keys(*part, count) for part in parts])


@pytest.mark.parametrize(("heads", "size", "count"), [(64, 128, 64), (2, 20, 300), (7, 33, 1)])
def test_the_best_keys_are_chosen_and_among_equals_the_earlier(heads, size, count, isa):
    """With two heads, a quarter of the scores are exactly 0."""
    batch = make_batch([1100, 3, 90], heads, 1, size, latent=True, dtype=torch.bfloat16)
    weights = [torch.randn(len(query), heads) for query in batch.queries]
    assert torch.equal(*choose(batch, weights, [(1090, 1100), (0, 3), (50, 90)], count))


def test_more_scores_than_one_wave_holds():
    batch = make_batch([3100], 2, 1, 4, latent=True)
    for tensor in (*batch.queries, *batch.keys, batch.cache):
        tensor.mul_(4).round_()  # Exact in fp32, so that no near tie can go either way.
    assert torch.equal(*choose(batch, [torch.ones(3100, 2)], [(0, 3100)], 16))


def test_sparse_attention_reads_only_the_chosen_keys(isa):
    layer, index = make_layer(LENGTHS, 50), make_batch(LENGTHS, 4, 1, 16, latent=True)
    chosen, _ = choose(index, [torch.rand(length, 4) for length in LENGTHS], SPANS, 80)
    found = layer.run(SPANS, (0, 300), chosen=chosen, activations="float")
    assert_close(found, layer.expected(SPANS, chosen=chosen), 1e-4)

    unchosen = torch.tensor(sorted(set(range(300)) - set(chosen[229].long().tolist())))
    layer.batch.cache[layer.batch.block_table[0, unchosen // 16], 0, unchosen % 16] = torch.nan
    alone = layer.run([(299, 300)], chosen=chosen[229:230], activations="float")
    assert torch.equal(alone[0], found[229])


@pytest.mark.parametrize("position", [-1, 5, torch.nan])
def test_a_chosen_key_that_a_token_cannot_see_is_refused(position):
    with pytest.raises(RuntimeError, match="cannot see"):
        make_layer([9]).run([(4, 5)], chosen=torch.tensor([[0.0, position]]))
