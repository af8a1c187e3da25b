"""Times the whole engine beside its peers, on the same GGUF files and numbers of threads.

python -m benchmarks.serving [FILE...] --llama-cpp BUILD/bin --ik-llama-cpp BUILD/bin

OpenVINO GenAI takes part if it is installed. Without a file, one with random weights is written.
"""

import argparse
import contextlib
import importlib.util
import os
from collections import defaultdict
from pathlib import Path
from statistics import median

from rich.console import Console
from rich.table import Table

from benchmarks import chart, random_file
from benchmarks.measure import machine
from benchmarks.serving.ceilings import ROOT, Ceilings, Cost, build_probe, measure_ceilings
from benchmarks.serving.engine import Engine
from benchmarks.serving.openvino_peer import OpenVino
from benchmarks.serving.peers import SETTINGS, Peer
from benchmarks.serving.workloads import WORKLOADS, Workload
from vllm_plugin_lowbit.host import usable_cores

USUAL_FILE = "llama-1b-q4_0"
console = Console(width=170, log_path=False)


def parse_arguments() -> tuple[argparse.Namespace, dict[str, Path]]:
    """The arguments, and the folder of each peer."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", type=Path, nargs="*")
    for name in SETTINGS:
        flag = "--" + name.replace("_", "-").replace(".", "-")
        parser.add_argument(flag, dest=name, type=Path, metavar="FOLDER", help="of its programs")
    parser.add_argument(
        "--workloads", nargs="+", choices=WORKLOADS, default=["prompt", "decode", "batch"]
    )
    halved = {max(1, usable_cores() >> times) for times in range(4)}
    parser.add_argument("--threads", type=int, nargs="+", default=halved)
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
    if not all(1 <= count <= usable_cores() for count in arguments.threads):
        parser.error(f"--threads must be from 1 to {usable_cores()}")
    return arguments, folders


def measure_file(
    file: Path, folders: dict[str, Path], workloads: list[Workload], rounds: int
) -> tuple[dict[Workload, dict[str, float]], Ceilings]:
    """The median rate of each engine, and the median ceilings between them."""
    peers = [Peer(name, folder, file) for name, folder in folders.items()]
    for peer in [peer for peer in peers if not peer.knows_the_model()]:
        console.log(f"{file.stem}; {peer.name} does not know its architecture")
        peers.remove(peer)
    rates = {workload: defaultdict(list) for workload in workloads}
    ceilings = []
    with contextlib.ExitStack() as stack:
        engines = [stack.enter_context(contextlib.closing(Engine(file))), *peers]
        if importlib.util.find_spec("openvino_genai"):
            engines.append(stack.enter_context(contextlib.closing(OpenVino(file))))
        for number in range(rounds):
            for workload in workloads:
                ceilings.append(measure_ceilings())
                for engine in engines[:: -1 if number % 2 else 1]:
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
    if not arguments.files:
        arguments.files = [ROOT / "build" / f"{USUAL_FILE}.gguf"]
        random_file.write(USUAL_FILE, str(arguments.files[0]))
    peers = [*SETTINGS, OpenVino.name]
    table = Table("file", "workload", "threads", "lowbit", "scaling", *peers, "vs the fastest")
    table.add_column("share")
    table.add_column("ceilings")
    table.title = f"Tokens a second; {machine()}"
    results: chart.Rates = defaultdict(dict)
    for file in arguments.files:
        cost, with_fewest = Cost(file), {}
        for threads in sorted(arguments.threads):
            os.environ["OMP_NUM_THREADS"] = str(threads)  # Every engine takes its count from this.
            medians, ceilings = measure_file(file, folders, workloads, arguments.rounds)
            for workload, rates in medians.items():
                results[workload.title][file.stem.upper()] = rates
                ours, theirs = rates[Engine.name], [rates.get(name, 0) for name in peers]
                table.add_row(
                    file.stem,
                    workload.title,
                    str(threads),
                    f"{ours:.1f}",
                    f"{ours / with_fewest.setdefault(workload, ours):.2f}x",
                    *(f"{rate:.1f}" if rate else "" for rate in theirs),
                    f"{ours / max(theirs):.2f}x" if any(theirs) else "",
                    cost.share(workload, ours, ceilings),
                    "{:.1f} GB/s, {:.0f} GOP/s".format(*(limit / 1e9 for limit in ceilings)),
                )
    console.print(table)
    if arguments.chart:
        chart.draw(results, table.title, arguments.chart)


if __name__ == "__main__":
    main()
