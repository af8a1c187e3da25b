"""What `weight_cache` and `prompt_cache` cost a first start, and what they save the next.

python -m benchmarks.restart MODEL [--tokens 6000] [--rounds 3]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from pathlib import Path
from statistics import median

from rich.console import Console
from rich.table import Table

from benchmarks.everyday import IMPORT, SETTINGS, SHORT, prompt
from benchmarks.measure import machine
from tests.support.server import serve

DECODED = 96


def one_start(model: str, folder: Path, options: dict, long: list[int]) -> tuple[dict, object]:
    """Returns its figures, and the logprobs that follow the long prompt."""
    lowbit = json.dumps({"lowbit": options | {"speculation": "off"}})
    flags = "--served-model-name", "model", "--additional-config", lowbit
    start = time.perf_counter()
    with serve(model, folder / "log", *flags) as client:
        ready = time.perf_counter()
        client.completions.create(prompt=prompt(SHORT), max_tokens=2, **SETTINGS)
        asked = time.perf_counter()
        greedy = SETTINGS | {"temperature": 0}
        answer = client.completions.create(prompt=long, max_tokens=1, logprobs=5, **greedy)
        answered = time.perf_counter()
        chunks = client.completions.create(
            prompt=prompt(SHORT), max_tokens=DECODED, stream=True, **SETTINGS
        )
        times = [time.perf_counter() for _ in chunks]
    figures = {
        "Ready after, s": ready - start,
        "The long prompt, s": answered - asked,
        "Tokens a second": (DECODED - 1) / (times[-1] - times[0]),
    }
    return figures, answer.choices[0].logprobs.top_logprobs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=6000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", DeprecationWarning)  # Of the completions endpoint.
    found, imports = defaultdict(lambda: defaultdict(list)), []
    for _ in range(arguments.rounds):
        imports.append(float(subprocess.check_output([sys.executable, "-c", IMPORT]).split()[-1]))
        long, answers = prompt(arguments.tokens), []
        # Not in /tmp, which may be memory.
        with tempfile.TemporaryDirectory(dir=".") as folder:
            caches = {"weight_cache": folder, "prompt_cache": folder}
            for name, options in {"No caches": {}, "Empty": caches, "Restarted": caches}.items():
                figures, answer = one_start(arguments.model, Path(folder), options, long)
                answers.append(answer)
                for row, figure in figures.items():
                    found[row][name].append(figure)
        assert answers == answers[:1] * 3, "the caches have changed an answer"
    table = Table("", *found["Ready after, s"], title=machine())
    for row, columns in found.items():
        table.add_row(row, *(f"{median(figures):.2f}" for figures in columns.values()))
    Console().print(table)
    print(f"One import of vLLM's server takes {median(imports):.1f} s.")


if __name__ == "__main__":
    main()
