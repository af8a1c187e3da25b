"""Work is cut finely enough for many threads, and the cuts change no bit."""

import heapq
import subprocess
from pathlib import Path

import pytest
import torch

from tests.support.attention import make_batch
from tests.support.building import ROOT
from tests.support.weights import SCHEMES
from vllm_plugin_lowbit import kernels

THREADS, MOST = 64, 1.5
ROWS_OF_8B = {"qkv": 6144, "out and down": 4096, "gate and up": 28672, "head": 128256}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    program = tmp_path_factory.mktemp("tasks") / "count"
    sources = [
        ROOT / f"csrc/cpu/{name}.cpp"
        for name in ("attention", "dequantize", "linear", "thread_pool")
    ]
    sources.append(Path(__file__).with_name("count_tasks.cpp"))
    subprocess.run(["c++", "-std=c++20", f"-I{ROOT}/csrc", *sources, "-o", program], check=True)

    def run(*arguments):
        lines = subprocess.check_output([program, *map(str, arguments)], text=True).splitlines()
        return [list(map(int, line.split())) for line in lines]

    return run


def imbalance(tasks, threads=THREADS):
    """The busiest thread's work over the mean, if the largest tasks are unluckily claimed last."""
    loads = [0] * threads
    for work in sorted(tasks):
        heapq.heapreplace(loads, loads[0] + work)
    return max(loads) * threads / sum(tasks)


@pytest.mark.parametrize("threads", [16, THREADS, 96, 128])
def test_products_of_a_decode_step_are_balanced(jobs, threads):
    for rows in (*ROWS_OF_8B.values(), 2048):
        for tokens in (1, 8):
            (tasks,) = jobs(threads, tokens, "product", rows)
            assert sum(tasks) == rows // 16
            assert imbalance(tasks, threads) <= MOST, (rows, tokens)


@pytest.mark.parametrize("tokens", [1, 5, 16])
def test_attention_of_a_decode_step_is_balanced(jobs, tokens):
    for length in (*range(256, 2400, 61), 4096, 4097, 30_000):
        keys, *merges = jobs(THREADS, tokens, "attention", 32, 8, length)
        assert sum(keys) == tokens * 32 * length
        assert max(map(imbalance, (keys, *merges))) <= MOST, length


def test_one_long_context_among_short_ones_is_shared(jobs):
    keys, _ = jobs(THREADS, 1, "attention", 32, 8, 30_000, *[100] * 31)
    assert imbalance(keys) <= MOST


def test_two_threads_get_whole_blocks_and_whole_contexts(jobs):
    assert set(jobs(2, 1, "product", 4096)[0]) == {4}
    assert jobs(2, 1, "attention", 32, 8, 4096) == [[4 * 4096] * 8]


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize(
    "options",
    [{}, {"window": 300}, {"sinks": torch.tensor([-torch.inf, -2.0, 1.0, 30.0])}],
    ids=list,
)
def test_shared_keys_give_the_same_bits(set_threads, options):
    batch, options = make_batch([900, 140], size=100), options | {"scale": 0.2}
    set_threads(1)
    whole = batch.run([(0, 900), (0, 140)], **options)
    torch.testing.assert_close(
        whole.double(), batch.expected([(0, 900), (0, 140)], **options), rtol=0, atol=2e-5
    )
    for threads, start, stop in [(2, 899, 900), (7, 768, 769), (16, 765, 772), (64, 420, 436)]:
        set_threads(threads)
        out = batch.run([(start, stop), (139, 140)], **options)
        assert torch.equal(out, torch.cat([whole[start:stop], whole[-1:]]))


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("scheme", SCHEMES)
def test_few_tokens_and_narrow_blocks_give_the_same_bits(set_threads, scheme):
    packed, x = kernels.pack(SCHEMES[scheme](150, 512)), torch.randn(60, 512)
    x[::3, 300] = 500
    whole = kernels.linear(x, packed)
    for threads in (1, 5, 10):  # Blocks of 4, 2 and 1 panels.
        set_threads(threads)
        for tokens in range(1, 18):
            assert torch.equal(kernels.linear(x[:tokens], packed), whole[:tokens]), tokens
