"""Times the whole engine beside llama.cpp and ik_llama.cpp, on the same GGUF files.

python -m benchmarks.serving FILE... --llama-cpp BUILD/bin --ik-llama-cpp BUILD/bin
"""

import argparse
import contextlib
from collections import defaultdict
from pathlib import Path
from statistics import median

from rich.console import Console
from rich.table import Table

from benchmarks import chart
from benchmarks.measure import machine
from benchmarks.serving.ceilings import Ceilings, Cost, build_probe, measure_ceilings
from benchmarks.serving.engine import Engine
from benchmarks.serving.peers import SETTINGS, Peer
from benchmarks.serving.workloads import WORKLOADS, Workload

console = Console(width=150, log_path=False)


def parse_arguments() -> tuple[argparse.Namespace, dict[str, Path]]:
    """The arguments, and the folder of each peer."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", type=Path, nargs="+")
    for name in SETTINGS:
        flag = "--" + name.replace("_", "-").replace(".", "-")
        parser.add_argument(flag, dest=name, type=Path, metavar="FOLDER", help="of its programs")
    parser.add_argument(
        "--workloads", nargs="+", choices=WORKLOADS, default=["prompt", "decode", "batch"]
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="the SVG or PNG file to draw")
    arguments = parser.parse_args()
    folders = {name: folder for name in SETTINGS if (folder := vars(arguments)[name])}
    programs = [
        f / name for f in folders.values() for name in ("llama-bench", "llama-batched-bench")
    ]
    for path in (*arguments.files, *programs):
        if not path.is_file():
            parser.error(f"{path} is not a file")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments, folders


def measure_file(
    file: Path, folders: dict[str, Path], workloads: list[Workload], rounds: int
) -> tuple[dict[Workload, dict[str, float]], Ceilings]:
    """The median rate of each engine, and the median ceilings between them."""
    peers = [Peer(name, folder, file) for name, folder in folders.items()]
    rates = {workload: defaultdict(list) for workload in workloads}
    ceilings = []
    with contextlib.closing(Engine(file)) as ours:
        for number in range(rounds):
            for workload in workloads:
                ceilings.append(measure_ceilings())
                for engine in [ours, *peers][:: -1 if number % 2 else 1]:
                    rate = engine.measure(workload)
                    rates[workload][engine.name].append(rate)
                    console.log(f"{file.stem}; {workload.title}; {engine.name}: {rate:.1f}")
    for peer in peers:
        console.log(peer.name, {each.title: flags.bench for each, flags in peer.best_flags.items()})
    medians = {w: {name: median(each) for name, each in rates[w].items()} for w in workloads}
    return medians, Ceilings(*map(median, zip(*ceilings, strict=True)))


def main() -> None:
    arguments, folders = parse_arguments()
    workloads = [WORKLOADS[name] for name in arguments.workloads]
    build_probe()
    table = Table("file", "workload", "lowbit", *folders, "vs the faster", "share", "ceilings")
    table.title = f"Tokens a second; {machine()}"
    results: chart.Rates = defaultdict(dict)
    for file in arguments.files:
        cost = Cost(file)
        medians, ceilings = measure_file(file, folders, workloads, arguments.rounds)
        for workload, rates in medians.items():
            results[workload.title][file.stem.upper()] = rates
            ours, theirs = rates[Engine.name], [rates[name] for name in folders]
            table.add_row(
                file.stem,
                workload.title,
                *(f"{rate:.1f}" for rate in (ours, *theirs)),
                f"{ours / max(theirs):.2f}x" if theirs else "",
                cost.share(workload, ours, ceilings),
                "{:.1f} GB/s, {:.0f} GOP/s".format(*(limit / 1e9 for limit in ceilings)),
            )
    console.print(table)
    if arguments.chart:
        chart.draw(results, table.title, arguments.chart)


if __name__ == "__main__":
    main()
