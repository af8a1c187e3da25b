import pytest
import torch

from tests.support.attention import make_batch
from vllm_plugin_lowbit.kernels import attention

pytestmark = pytest.mark.usefixtures("isa")

LENGTHS = [150, 1, 70, 33, 64]
SPANS = [(0, 150), (0, 1), (69, 70), (20, 20), (41, 64)]  # Prompts, a decode, none, a chunk.
OPTIONS = {
    "plain": {},
    "window": {"window": 37},
    "window of one": {"window": 1},
    "soft cap": {"soft_cap": 2.0},
    "alibi": {"alibi_slopes": torch.tensor([0.5, 0.25, 0.1, 0.01])},
    "sinks": {"sinks": torch.tensor([-torch.inf, -2.0, 1.0, 30.0])},
    "sinks and window": {"sinks": torch.tensor([0.0, -2.0, 1.0, 3.0]), "window": 70},
}


def assert_matches(batch, **options):
    out = batch.run(SPANS, **options)
    eps = torch.finfo(out.dtype).eps
    torch.testing.assert_close(out.double(), batch.expected(SPANS, **options), rtol=eps, atol=2e-5)


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_options(option, dtype):
    assert_matches(make_batch(LENGTHS, dtype=dtype), scale=0.2, **OPTIONS[option])


@pytest.mark.parametrize(
    ("heads", "cache_heads", "size", "value_size", "block_size"),
    [
        (1, 1, 8, 8, 16),
        (7, 1, 80, 80, 48),
        (6, 2, 100, 100, 32),
        (3, 3, 192, 128, 128),
        (71, 1, 64, 64, 16),
        (2, 1, 512, 512, 16),
    ],
)
def test_shapes(heads, cache_heads, size, value_size, block_size):
    batch = make_batch(LENGTHS, heads, cache_heads, size, value_size, block_size, torch.bfloat16)
    assert_matches(batch, scale=size**-0.5)


def test_large_scores_do_not_overflow():
    batch = make_batch(LENGTHS)
    out = batch.run(SPANS, scale=100.0)
    torch.testing.assert_close(out.double(), batch.expected(SPANS, scale=100.0), rtol=0, atol=2e-3)


@pytest.mark.parametrize("option", OPTIONS)
def test_a_row_has_the_same_bits_in_any_chunk(option, set_threads):
    batch, options = make_batch([150]), {"scale": 0.2, **OPTIONS[option]}
    expected = batch.run([(0, 150)], **options)
    for threads, size in [(1, 1), (3, 7), (8, 50)]:
        set_threads(threads)
        chunks = [batch.run([(i, min(150, i + size))], **options) for i in range(0, 150, size)]
        assert torch.equal(torch.cat(chunks), expected)


def test_blocks_behind_the_window_are_never_read():
    batch = make_batch([150])
    expected = batch.run([(149, 150)], scale=0.2, window=22)
    batch.cache[batch.block_table[0, :8].long()] = float("nan")
    assert torch.equal(batch.run([(149, 150)], scale=0.2, window=22), expected)


def test_a_negative_slot_writes_nothing():
    cache, ones = torch.zeros(2, 1, 16, 16), torch.ones(2, 1, 8)
    attention.write_cache(cache, ones, ones, torch.tensor([-1, 17]))
    assert cache.sum((1, 2, 3)).tolist() == [0, 16]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("heads", "size", "value_size"), [(16, 576, 512), (3, 80, 64)])
def test_a_latent_cache_holds_keys_whose_starts_are_the_values(dtype, heads, size, value_size):
    batch = make_batch(LENGTHS, heads, 1, size, value_size, 32, dtype, latent=True)
    assert batch.cache.shape[-1] == size
    assert_matches(batch, scale=size**-0.5)
    assert_matches(batch, scale=size**-0.5, window=37)
