"""Times our GPU kernels beside cuBLAS bf16 and each peer that is found, and prints one table.

    python -m benchmarks.gpu.speed

Each peer runs in a process of its own, so that one that hangs or faults loses only its own cells.
"""

import json
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from rich.console import Console
from rich.table import Table

from benchmarks.gpu import contenders
from benchmarks.gpu.contenders import Contender
from benchmarks.shapes import DEEPSEEK_V3, LLAMA_8B
from vllm_plugin_lowbit.kernels.gpu.device import describe
from vllm_plugin_lowbit.weight import ceil_div

ROTATED_BYTES = 200 << 20  # Several times any L2, so that weights come from memory.
MOST_COPIES = 32
SECONDS_A_PEER = 24  # Some compile a kernel for each cell.
REPLAYS = 7

Cell = tuple[int, int, int]  # Outputs, inputs and tokens.


class Suite(NamedTuple):
    bytes_a_weight: float
    shapes: Sequence[tuple[int, int]]
    ours: dict[str, Contender]
    peers: dict[str, Contender]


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


class Setup(NamedTuple):
    device: torch.device
    suites: dict[str, Suite]
    tokens: Sequence[int] = (1, 16, 64, 128, 256, 512, 4096)
    timer: Callable[[Callable[[], object]], float] = graph_seconds


SUITES = {
    "int4 g128": Suite(0.5 + 2 / 128, LLAMA_8B, contenders.OUR_INT4, contenders.INT4_PEERS),
    "block FP8": Suite(1, DEEPSEEK_V3, contenders.OUR_FP8, contenders.FP8_PEERS),
}


def measure(setup: Setup, suite: Suite, contender: Contender) -> Iterator[tuple[Cell, float]]:
    """The seconds of one product in each cell."""

    def run(products: Sequence[Callable], x: torch.Tensor) -> None:
        for product in products:
            product(x)

    for rows, columns in suite.shapes:
        copies = min(
            ceil_div(ROTATED_BYTES, int(rows * columns * suite.bytes_a_weight)), MOST_COPIES
        )
        products = [contender(rows, columns, setup.device) for _ in range(copies)]
        for tokens in setup.tokens:
            x = torch.randn(tokens, columns, dtype=contenders.DTYPE, device=setup.device)
            yield (rows, columns, tokens), setup.timer(partial(run, products, x)) / copies


def measure_peer(suite: str, name: str) -> dict[Cell, float]:
    command = [sys.executable, "-m", sys.modules["__main__"].__spec__.name, suite, name]
    try:
        output = subprocess.run(
            command, capture_output=True, timeout=SECONDS_A_PEER, check=True
        ).stdout
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
        output, last_lines = error.stdout or b"", (error.stderr or b"").splitlines()[-1:]
        is_late = isinstance(error, subprocess.TimeoutExpired)
        reason = "out of time" if is_late else b"".join(last_lines).decode(errors="replace")
        print(f"{suite}, {name}: {reason:.150}")
    lines = (json.loads(line) for line in output.splitlines() if line.startswith(b"[["))
    return {tuple(cell): seconds for cell, seconds in lines}


def print_table(setup: Setup, results: dict[str, dict[str, dict[Cell, float]]]) -> None:
    found = (name for columns in results.values() for name, cells in columns.items() if cells)
    others = [name for name in dict.fromkeys(found) if name != "lowbit"]
    title = f"{describe(setup.device)}. After GB/s come others' times over lowbit's."
    headers = ("weights", "N x K", "tokens", "us", "TFLOP/s", "GB/s", *others)
    table = Table(*headers, title=title, box=None, padding=(0, 1, 0, 0))
    for suite, columns in results.items():
        for cell, ours in columns["lowbit"].items():
            rows, inputs, tokens = cell
            bytes_read = rows * inputs * setup.suites[suite].bytes_a_weight
            rates = (ours * 1e6, 2 * rows * inputs * tokens / ours / 1e12, bytes_read / ours / 1e9)
            theirs = (columns.get(name, {}).get(cell) for name in others)
            table.add_row(
                *(suite, f"{rows}x{inputs}", str(tokens)),
                *(f"{rate:.1f}" for rate in rates),
                *(f"{seconds / ours:.2f}" if seconds else "" for seconds in theirs),
            )
    Console(width=200).print(table)


def main(setup: Setup) -> None:
    if sys.argv[1:]:
        suite = setup.suites[sys.argv[1]]
        for result in measure(setup, suite, suite.peers[sys.argv[2]]):
            print(json.dumps(result), flush=True)
        return
    results: dict[str, dict[str, dict[Cell, float]]] = {}
    try:
        for title, suite in setup.suites.items():
            for name, contender in suite.ours.items():
                results.setdefault(title, {}).setdefault(name, {}).update(
                    measure(setup, suite, contender)
                )
        for title, suite in setup.suites.items():
            results[title] |= {name: measure_peer(title, name) for name in suite.peers}
    finally:
        print_table(setup, results)


if __name__ == "__main__":
    main(Setup(torch.device("cuda", 0), SUITES))
