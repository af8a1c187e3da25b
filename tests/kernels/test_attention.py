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


FP8 = pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])


@FP8
@pytest.mark.parametrize("size", [64, 100])
def test_an_fp8_cache(dtype, size):
    assert_matches(make_batch(LENGTHS, size=size, cache_dtype=dtype), scale=0.2, soft_cap=9.0)


@FP8
def test_an_fp8_cache_rounds_as_torch_does_but_saturates(dtype):
    values = torch.arange(1 << 16).short().view(torch.float16).nan_to_num(0).view(64, 1, 1024)
    cache, largest = torch.zeros(1, 1, 64, 2048).to(dtype), torch.finfo(dtype).max
    attention.write_cache(cache, values, values, torch.arange(64))
    expected = values.float().clamp(-largest, largest).to(dtype).flatten()
    assert torch.equal(cache.flatten()[: 1 << 16].view(torch.uint8), expected.view(torch.uint8))


def test_the_tokens_of_an_image_see_all_of_it():
    batch, last = make_batch([150]), torch.arange(150, dtype=torch.int32)
    last[20:140] = 139
    query, key, value = (x[0].transpose(0, 1) for x in (batch.queries, batch.keys, batch.values))
    positions = torch.arange(150)
    is_seen = (positions <= last[:, None]) & (positions > positions[:, None] - 37)
    expected = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, is_seen, scale=0.2, enable_gqa=True
    )
    out = batch.run([(10, 150)], scale=0.2, window=37, last_visible=last[10:])
    torch.testing.assert_close(out, expected.transpose(0, 1)[10:])
    with pytest.raises(RuntimeError, match="last_visible must lie between"):
        batch.run([(10, 100)], scale=0.2, last_visible=last[10:100])
