"""The weights and the timing that the benchmarks share."""

import statistics
import time
from collections.abc import Callable, Sequence

import cpuinfo
import torch

from vllm_plugin_lowbit.kernels.cpu.library import describe
from vllm_plugin_lowbit.kernels.cpu.memory import allocate
from vllm_plugin_lowbit.weight import Grid, QuantizedWeight

SETTLE_SECONDS = 0.2  # Lets the last engine's threads stop spinning.
SHORTEST_SAMPLE = 0.2


def int4_weight(
    rows: int, columns: int, group: int = 128, symmetric: bool = False
) -> QuantizedWeight:
    shape = (rows, columns // group)
    zeros = Grid(torch.randint(6, 11, shape, dtype=torch.uint8), 1, group)
    return QuantizedWeight(
        torch.randint(16, (rows, columns), dtype=torch.uint8),
        bits=4,
        scales=(Grid((torch.rand(shape) + 1).div(256).half(), 1, group),),
        zero=8 if symmetric else zeros,
    )


def machine() -> str:
    return f"{cpuinfo.get_cpu_info()['brand_raw']}; {describe()}"


def run_all(function: Callable, *arguments: Sequence) -> Callable[[], None]:
    """A pass that calls `function` with each set of arguments."""

    def run() -> None:
        for chosen in zip(*arguments, strict=True):
            function(*chosen)

    return run


def time_in_turns(passes: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """The median seconds of each pass. Taking turns spreads a machine's drift over them all."""
    samples: dict[str, list[float]] = {name: [] for name in passes}
    for _ in range(rounds):
        for name, run in passes.items():
            time.sleep(SETTLE_SECONDS)
            start, count = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - start) < SHORTEST_SAMPLE:
                run()
                count += 1
            samples[name].append(elapsed / count)
    return {name: statistics.median(times) for name, times in samples.items()}


def bandwidth_probe(size: int = 1 << 30) -> tuple[Callable[[], object], int]:
    """A pass that only reads `size` bytes of huge pages: the faster of two ways to.

    It uses torch and its BLAS, not our kernels, so that it is a ceiling that we did not write.
    """
    memory = allocate(size).view(torch.float32).fill_(1)
    vector = torch.ones(4096)
    ways = {"sum": memory.sum, "gemv": lambda: memory.view(-1, 4096) @ vector}
    seconds = time_in_turns(ways, rounds=3)
    return ways[min(seconds, key=seconds.__getitem__)], size
