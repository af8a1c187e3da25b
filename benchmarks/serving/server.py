"""What a real server keeps of the engine's speed, and what it takes while it is idle.

python -m benchmarks.serving.server MODEL
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import openai
import psutil
from rich.console import Console
from rich.table import Table

from benchmarks.measure import machine
from benchmarks.serving.engine import Engine
from benchmarks.serving.workloads import SPARE_STEPS, WORKLOADS, Progress, Workload, decode_rate
from tests.support.server import serve

IDLE_SECONDS = 20


def streamed_rate(client: openai.OpenAI, model: Path, workload: Workload) -> float:
    def stream(prompt: list[int]) -> Progress:
        chunks = client.completions.create(
            model=str(model),
            prompt=prompt,
            temperature=0,
            max_tokens=1 + workload.steps + SPARE_STEPS,
            stream=True,
            stream_options={"include_usage": True, "continuous_usage_stats": True},
            extra_body={"ignore_eos": True},
        )
        return [(time.perf_counter(), c.usage.completion_tokens) for c in chunks if c.choices]

    with ThreadPoolExecutor(workload.sequences) as callers:
        return decode_rate(list(callers.map(stream, workload.prompts())))


@contextlib.contextmanager
def busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def idle_share_of_a_core() -> float:
    """Of all the processes below this one."""
    processes = psutil.Process().children(recursive=True)
    before = sum(sum(process.cpu_times()[:2]) for process in processes)
    time.sleep(IDLE_SECONDS)
    return (sum(sum(process.cpu_times()[:2]) for process in processes) - before) / IDLE_SECONDS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    model, one, many = arguments.model, WORKLOADS["decode"], WORKLOADS["batch"]
    rates = defaultdict(list)
    flag = '--additional-config={"lowbit": {"speculation": "off"}}'  # As in `Engine`.
    with tempfile.TemporaryDirectory() as folder, serve(model, Path(folder, "log"), flag) as client:
        with contextlib.closing(Engine(model)) as offline:
            for _ in range(arguments.rounds):
                for workload in (one, many):
                    rates[workload, "offline"].append(offline.measure(workload))
                    rates[workload, "streamed"].append(streamed_rate(client, model, workload))
                with busy_process():
                    rates[one, "beside a busy process"].append(streamed_rate(client, model, one))
        idle = idle_share_of_a_core()
    table = Table("workload", "how", "tokens a second", "of offline", title=machine())
    for (workload, how), each in rates.items():
        share = median(each) / median(rates[workload, "offline"])
        table.add_row(workload.title, how, f"{median(each):.1f}", f"{share:.0%}")
    table.caption = f"The idle server uses {idle:.1%} of a core."
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
