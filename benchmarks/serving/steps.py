"""What a step costs by its number of tokens, and what speculation costs a busy server.

python -m benchmarks.serving.steps MODEL
"""

import argparse
import contextlib
from pathlib import Path
from statistics import median

from rich.console import Console
from rich.table import Table

from benchmarks.measure import machine
from benchmarks.serving.engine import Engine
from benchmarks.serving.workloads import WORKLOADS, Workload

SIZES = (1, 2, 4, 6, 8, 16)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--rounds", type=int, default=9)
    given = parser.parse_args()
    workloads = [Workload("steps", 16, sequences=size, steps=12) for size in SIZES]
    rounds, shares, busy = [], [], WORKLOADS["batch"]
    with (
        contextlib.closing(Engine(given.model)) as plain,
        contextlib.closing(Engine(given.model, speculation="auto")) as default,
    ):
        for number in range(given.rounds):
            rounds.append([each.sequences / plain.measure(each) for each in workloads])
            order = (default, plain) if number % 2 else (plain, default)
            rates = [{each: each.measure(busy) for each in turn} for turn in (order, order[::-1])]
            shares += [rate[default] / rate[plain] for rate in rates]
    table = Table("tokens", "ms", "of one", title=machine())
    for size, seconds in zip(SIZES, zip(*rounds, strict=True), strict=True):
        ratio = median(own / each[0] for own, each in zip(seconds, rounds, strict=True))
        table.add_row(str(size), f"{1000 * median(seconds):.1f}", f"{ratio:.2f}x")
    Console(width=120).print(table)
    print(f"With {busy.sequences} sequences, speculation leaves {median(shares):.1%} of the speed.")


if __name__ == "__main__":
    main()
