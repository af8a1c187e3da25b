"""What every engine is asked to do."""

import random
from collections.abc import Sequence
from typing import NamedTuple

# Requests reach the engine one by one, so the first may be a few steps ahead of the last.
SPARE_STEPS = 3


class Workload(NamedTuple):
    title: str
    prompt: int
    sequences: int = 1
    steps: int = 0  # Decode steps to time. With none, the prompt is what is timed.

    def prompts(self, seed: int = 0) -> list[list[int]]:
        """One token more before a decode, so that all the others can stay in the prefix cache."""
        draws = random.Random(f"{self.title} {seed}")
        count = self.prompt + bool(self.steps)
        return [draws.choices(range(300, 30_000), k=count) for _ in range(self.sequences)]


WORKLOADS = {
    "prompt": Workload("prompt of 512 tokens", 512),
    "decode": Workload("decode, one sequence", 0, steps=64),
    "batch": Workload("decode, 32 sequences", 128, sequences=32, steps=8),
    "long": Workload("decode after 4,096 tokens", 4096, steps=32),
}

Progress = Sequence[tuple[float, int]]  # When a request had how many tokens.


def decode_rate(requests: Sequence[Progress]) -> float:
    """Tokens a second, over the time in which every request was decoding."""
    start = max(progress[0][0] for progress in requests)
    end = min(progress[-1][0] for progress in requests)
    inside = [[each for each in progress if start <= each[0] <= end] for progress in requests]
    return sum((seen[-1][1] - seen[0][1]) / (seen[-1][0] - seen[0][0]) for seen in inside)
