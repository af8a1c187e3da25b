"""What an MTP layer gains if its drafts are kept at the published rate, and costs if none is.

python -m benchmarks.serving.draft_layers FILE.gguf

The layer does all of its work. But its weights may be random, so each guess is then swapped for one
that is right at that rate. Lookup is off, since an answer from random weights repeats itself.
"""

import argparse
import contextlib
import os
import random
from pathlib import Path
from statistics import median
from unittest import mock

from rich.console import Console
from rich.table import Table

from benchmarks.measure import machine
from benchmarks.serving.engine import Engine
from benchmarks.serving.workloads import WORKLOADS, Workload
from vllm_plugin_lowbit.serving.cpu.speculation.guessing import Guesser
from vllm_plugin_lowbit.serving.cpu.speculation.layer_drafts import LayerDrafts

PUBLISHED_RATE = 0.75  # With three drafts, a step then gives 2.7 tokens.
ONE = Workload("decode, one sequence", 32, steps=64)
BUSY = Workload("decode, 32 sequences", 4, sequences=32, steps=16)


def drafting_engine(model: Path, text: list[int], rate: float) -> Engine:
    """`text` is the prompt of `ONE` and its answer. The engine's fork keeps the patches."""
    ask, draw = LayerDrafts._ask, random.Random(0)

    def guess(self, request, tokens):
        if ask(self, request, tokens) is None:
            return None
        is_right = draw.random() < rate and len(tokens) < len(text)
        return text[len(tokens)] if is_right else 0, PUBLISHED_RATE

    def no_match(self, match):
        return None

    with (
        mock.patch.object(LayerDrafts, "_ask", guess),
        mock.patch.object(Guesser, "_looked_up", no_match),
    ):
        return Engine(model, speculation="auto", max_model_len=4096)


def in_turns(off: Engine, on: Engine, workload: Workload, rounds: int) -> list[str]:
    """The two rates, and their ratio."""
    rows = []
    for number in range(rounds + 1):
        rates = {each: each.measure(workload) for each in ((off, on) if number % 2 else (on, off))}
        rows.append((rates[off], rates[on], rates[on] / rates[off]))
    plain, drafting, ratio = map(median, zip(*rows[1:], strict=True))  # The first is for learning.
    return [f"{plain:.1f}", f"{drafting:.1f}", f"{ratio:.3f}x"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
    table = Table("Workload", "Drafts kept", "Off", "On", "Ratio", title=machine())
    with contextlib.ExitStack() as engines:
        off = engines.enter_context(contextlib.closing(Engine(given.model, max_model_len=4096)))
        text = off.completed(ONE)
        kept, never = (
            engines.enter_context(contextlib.closing(drafting_engine(given.model, text, rate)))
            for rate in (PUBLISHED_RATE, 0)
        )
        table.add_row(ONE.title, f"{PUBLISHED_RATE:.0%}", *in_turns(off, kept, ONE, given.rounds))
        for workload in (ONE, BUSY, WORKLOADS["prompt"]):
            table.add_row(workload.title, "none", *in_turns(off, never, workload, given.rounds))
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
