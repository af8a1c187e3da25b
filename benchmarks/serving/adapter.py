"""What a rank-16 adapter on every linear layer leaves of the engine's speed.

python -m benchmarks.serving.adapter MODEL
"""

import argparse
import contextlib
import multiprocessing
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

from rich.console import Console
from rich.table import Table

from benchmarks.measure import machine
from benchmarks.serving.engine import Engine
from benchmarks.serving.workloads import WORKLOADS
from tests.support.adapters import with_adapter
from vllm_plugin_lowbit import hf


def write_adapter(model: Path, folder: str) -> None:
    with_adapter(hf.load_model(model), r=16).save_pretrained(folder, save_embedding_layers=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    model, rates = arguments.model, defaultdict(list)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        with multiprocessing.get_context("spawn").Pool(
            1
        ) as pool:  # Its threads must not be forked.
            pool.apply(write_adapter, (model, folder))
        engines = [
            stack.enter_context(contextlib.closing(Engine(model, a))) for a in (None, folder)
        ]
        for _ in range(arguments.rounds):
            for name in ("prompt", "decode", "batch"):
                rates[name].append([engine.measure(WORKLOADS[name]) for engine in engines])
    table = Table("workload", "base", "with the adapter", "share", title=machine())
    for name, pairs in rates.items():
        base, adapted = map(median, zip(*pairs, strict=True))
        table.add_row(
            WORKLOADS[name].title, f"{base:.1f}", f"{adapted:.1f}", f"{adapted / base:.0%}"
        )
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
