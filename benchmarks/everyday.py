"""What it is like to live with a server: its start, its memory, and its pauses under a long prompt.

python -m benchmarks.everyday MODEL.gguf [--llama-cpp BUILD/bin]
"""

import argparse
import contextlib
import itertools
import random
import subprocess
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import openai
import psutil
from rich.console import Console
from rich.table import Table

from benchmarks.conversation.servers import peer_server
from benchmarks.measure import machine
from tests.support.server import held_bytes, serve

LONG, SHORT, USUAL_GAPS = 3000, 20, 50
IMPORT = (
    "import time; start = time.perf_counter(); "
    "import vllm.entrypoints.cli.serve, vllm.v1.engine.core; print(time.perf_counter() - start)"
)
SETTINGS = {"model": "model", "temperature": 1, "extra_body": {"ignore_eos": True}}

Start = Callable[[], contextlib.AbstractContextManager[openai.OpenAI]]

_draws = random.Random(0)


def prompt(tokens: int) -> list[int]:
    return _draws.choices(range(300, 30_000), k=tokens)


def seconds_to_read(client: openai.OpenAI, tokens: int) -> float:
    start = time.perf_counter()
    client.completions.create(prompt=prompt(tokens), max_tokens=1, **SETTINGS)
    return time.perf_counter() - start


def beside_a_stream(client: openai.OpenAI) -> dict[str, float]:
    chunks = client.completions.create(
        prompt=prompt(SHORT), max_tokens=900, stream=True, **SETTINGS
    )
    with chunks, ThreadPoolExecutor(1) as caller:
        times = (time.perf_counter() for _ in chunks)
        alone = list(itertools.islice(times, USUAL_GAPS + 1))
        reading = caller.submit(seconds_to_read, client, LONG)
        beside = [alone[-1], *itertools.takewhile(lambda _: not reading.done(), times)]
        beside.append(time.perf_counter())
    usual, longest = (
        pick(after - before for before, after in itertools.pairwise(each))
        for pick, each in ((median, alone), (max, beside))
    )
    return {
        "Longest pause beside the prompt, in usual gaps": longest / usual,
        "The prompt beside a stream, s": reading.result(),
    }


def short_after_long(client: openai.OpenAI) -> float:
    with ThreadPoolExecutor(1) as caller:
        caller.submit(seconds_to_read, client, LONG)
        time.sleep(0.2)
        return seconds_to_read(client, SHORT)


def gigabytes_beside(model: Path) -> float:
    """Of the processes below this one. A page that they share counts once."""
    return (held_bytes(psutil.Process().children(recursive=True)) - model.stat().st_size) / 1e9


def one_life(start_server: Start, model: Path, unit: float) -> dict[str, float]:
    start = time.perf_counter()
    with start_server() as client:
        ready = time.perf_counter() - start
        client.completions.create(prompt=prompt(SHORT), max_tokens=USUAL_GAPS, **SETTINGS)
        return {
            "Ready, s": ready,
            "Ready, in imports": ready / unit,
            "Memory after an answer, GB": gigabytes_beside(model),
            **beside_a_stream(client),
            "Memory after the prompt, GB": gigabytes_beside(model),
            "A short prompt after the long one, s": short_after_long(client),
        }


def lone_speed(ours: Start, uncut: Start, rounds: int) -> float:
    """As a share of the speed with vLLM's own steps."""
    with ours() as first, uncut() as second:
        shares = []
        for turn in (1, -1) * rounds:
            times = [seconds_to_read(client, LONG) for client in (first, second)[::turn]][::turn]
            shares.append(times[1] / times[0])
    return median(shares)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--llama-cpp", type=Path, help="the folder of llama-server")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    warnings.simplefilter("ignore", DeprecationWarning)  # The client's, about plain completions.
    model, units, results = given.model, [], defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as folder:
        name = "--served-model-name=model"
        servers = {"lowbit": partial(serve, model, Path(folder, "log"), name)}
        if given.llama_cpp:
            program, flags = given.llama_cpp / "llama-server", ("-np", "2", "-c", "8192")
            servers["llama.cpp"] = partial(
                peer_server, program, model, Path(folder, "peer"), *flags
            )
        for _ in range(given.rounds):
            units.append(float(subprocess.check_output([sys.executable, "-c", IMPORT]).split()[-1]))
            for server, start in servers.items():
                for figure, value in one_life(start, model, units[-1]).items():
                    results[figure][server].append(value)
        uncut = partial(
            serve, model, Path(folder, "uncut"), name, "--long-prefill-token-threshold=4096"
        )
        share = lone_speed(servers["lowbit"], uncut, given.rounds)
    table = Table("", *servers, title=machine())
    for figure, by_server in results.items():
        table.add_row(figure, *(f"{median(values):.2f}" for values in by_server.values()))
    Console(width=120).print(table)
    print(f"One import of vLLM's server takes {median(units):.1f} s.")
    print(f"A prompt of {LONG} tokens that is alone keeps {share:.1%} of its speed.")


if __name__ == "__main__":
    main()
