"""Times our GPU kernels beside cuBLAS bf16 and each peer that is found, and prints one table."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from rich.console import Console
from rich.table import Table

from benchmarks.gpu import contenders
from benchmarks.gpu.contenders import Contender
from benchmarks.shapes import DEEPSEEK_V3, LLAMA_8B
from vllm_plugin_lowbit.kernels.gpu.device import describe
from vllm_plugin_lowbit.weight import ceil_div

TOKENS = (1, 16, 64, 128, 256, 512, 4096)
ROTATED_BYTES = 200 << 20  # Several times any L2, so that weights come from memory.
SECONDS_A_PEER = 25  # Some compile a kernel for each cell.
REPLAYS = 7


class Suite(NamedTuple):
    name: str
    bytes_a_weight: float
    shapes: Sequence[tuple[int, int]]
    contenders: dict[str, Contender]


SUITES = (
    Suite("int4 g128", 0.5 + 2 / 128, LLAMA_8B, contenders.INT4),
    Suite("block FP8", 1, DEEPSEEK_V3, contenders.BLOCK_FP8),
)
Cell = tuple[tuple[int, int], int]  # A shape, and a number of tokens.
Timer = Callable[[Callable[[], object]], float]


def graph_seconds(run: Callable[[], object]) -> float:
    """The median of a CUDA graph's replays, which leaves out Python as serving does."""
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) / 1e3


def measure(
    suite: Suite, name: str, tokens: Sequence[int], device: torch.device, timer: Timer
) -> tuple[dict[Cell, float], str | None]:
    """The seconds of a product in each cell, and why any are missing."""
    seconds: dict[Cell, float] = {}
    problem, deadline = None, time.monotonic() + SECONDS_A_PEER
    for shape in suite.shapes:
        copies = min(ceil_div(ROTATED_BYTES, int(shape[0] * shape[1] * suite.bytes_a_weight)), 32)
        try:
            products = [suite.contenders[name](*shape, device) for _ in range(copies)]
            for count in tokens:
                if name != "lowbit" and time.monotonic() > deadline:
                    return seconds, f"stopped after {SECONDS_A_PEER} s"
                x = torch.randn(count, shape[1], dtype=contenders.DTYPE, device=device)
                seconds[shape, count] = timer(_all_of(products, x)) / copies
        except Exception as error:
            if name == "lowbit":
                raise
            problem = f"{type(error).__name__}: {error!s:.150}"
    return seconds, problem


def _all_of(products: Sequence[Callable], x: torch.Tensor) -> Callable[[], None]:
    def run() -> None:
        for product in products:
            product(x)

    return run


def report(
    device: torch.device,
    suites: Sequence[Suite] = SUITES,
    tokens: Sequence[int] = TOKENS,
    timer: Timer = graph_seconds,
) -> None:
    # Ours go first: a peer that faults takes the GPU's context with it.
    entries = [(suite, name) for suite in suites for name in suite.contenders]
    entries.sort(key=lambda entry: not entry[1].startswith(("lowbit", "cuBLAS", "our")))
    results = {
        (suite.name, name): measure(suite, name, tokens, device, timer) for suite, name in entries
    }
    found = (name for (_, name), (seconds, _) in results.items() if seconds and name != "lowbit")
    others = list(dict.fromkeys(found))
    title = f"{describe(device)}. Others are their time over lowbit's."
    table = Table(
        "weights", "N x K", "tokens", "us", "TFLOP/s", "GB/s", *others, title=title, box=None
    )
    for suite in suites:
        for (shape, count), ours in results[suite.name, "lowbit"][0].items():
            size = shape[0] * shape[1]
            rates = (
                ours * 1e6,
                2 * size * count / ours / 1e12,
                size * suite.bytes_a_weight / ours / 1e9,
            )
            theirs = (
                results.get((suite.name, name), ({},))[0].get((shape, count)) for name in others
            )
            ratios = (f"{seconds / ours:.2f}" if seconds else "" for seconds in theirs)
            cell = (suite.name, f"{shape[0]}x{shape[1]}", str(count))
            table.add_row(*cell, *(f"{rate:.1f}" for rate in rates), *ratios)
    for (suite_name, name), (_, problem) in results.items():
        if problem:
            print(f"{suite_name}, {name}: {problem}")
    Console(width=200).print(table)


if __name__ == "__main__":
    report(torch.device("cuda", 0))
