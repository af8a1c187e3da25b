"""Rounds the sum of a matrix and an adapter so that the adapter survives.

An adapter often changes a weight by less than half a step of 8 bits. A quantized weight already
lies on a grid, so rounding to the nearest value would undo that change in the same way throughout.
Instead, each run of rows makes up for what the earlier ones lost along the adapter's outputs.
"""

from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

from vllm_plugin_lowbit.weight import ceil_div

Rounded = TypeVar("Rounded")
MOST_RUNS, FEWEST_ROWS = 128, 16
# Above 1, the loss is made up early. The damping keeps the last rows from overdoing it.
GAIN, DAMPING = 2.0, 0.05


def merged_runs(
    base: Callable[[int, int], Tensor],
    down: Tensor,
    up: Tensor,
    round_rows: Callable[[Tensor], tuple[Rounded, Tensor]],
) -> Iterator[Rounded]:
    """`base` gives a copy of a range of rows, and `round_rows` their stored form and its values."""
    outputs = torch.linalg.qr(up).Q
    lost = outputs.new_zeros(outputs.shape[1], down.shape[1])
    still_to_come = (1 + DAMPING) * torch.eye(len(lost))
    count = max(ceil_div(len(up), MOST_RUNS), FEWEST_ROWS)
    for start in range(0, len(up), count):
        stop = min(start + count, len(up))
        exact, own = base(start, stop).addmm_(up[start:stop], down), outputs[start:stop]
        shares = torch.linalg.solve(still_to_come, own.T).T
        rounded, values = round_rows(torch.addmm(exact, shares, lost, alpha=GAIN))
        lost.addmm_(own.T, exact - values)
        still_to_come -= own.T @ own
        yield rounded
