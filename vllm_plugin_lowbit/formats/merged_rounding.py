"""Rounds the sum of a matrix and an adapter so that the adapter survives.

An adapter often changes a weight by less than half a step of 8 bits. A quantized weight already
lies on a grid, so rounding to the nearest value would undo that change in the same way throughout.
Instead, each run of rows makes up for what the earlier ones lost along the adapter's outputs.
That adds a little noise, so it is done only where a trial shows that the change would be undone.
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
TRIED_ELEMENTS = 1 << 19
# A loss counts if it is this share of the change, and this many times what noise would lose.
LEAST_SHARE, LEAST_DEVIATIONS = 0.01, 8


def merged_runs(
    base: Callable[[int, int], Tensor],
    down: Tensor,
    up: Tensor,
    round_rows: Callable[[Tensor], tuple[Rounded, Tensor]],
) -> Iterator[Rounded]:
    """`base` gives a copy of a range of rows, and `round_rows` their stored form and its values."""
    count = max(ceil_div(len(up), MOST_RUNS), FEWEST_ROWS)
    runs = [slice(start, min(start + count, len(up))) for start in range(0, len(up), count)]

    def merged(run: slice) -> Tensor:
        return base(run.start, run.stop).addmm_(up[run], down)

    most_changed = sorted(runs, key=lambda run: -float(up[run].norm()))
    tried = most_changed[: ceil_div(TRIED_ELEMENTS, count * down.shape[1])]
    errors = torch.cat([values - round_rows(values)[1] for values in map(merged, tried)])
    if not _undoes(errors, torch.cat([up[run] for run in tried]) @ down):
        yield from (round_rows(merged(run))[0] for run in runs)
        return
    outputs = torch.linalg.qr(up).Q
    lost = outputs.new_zeros(outputs.shape[1], down.shape[1])
    still_to_come = (1 + DAMPING) * torch.eye(len(lost))
    for run in runs:
        exact, own = merged(run), outputs[run]
        own_part = own.T @ own
        still_to_come -= own_part
        # However few rows are still to come, a run makes up for no more than has been lost.
        shares = torch.linalg.solve(own_part + still_to_come / GAIN, own.T).T
        rounded, values = round_rows(torch.addmm(exact, shares, lost))
        lost.addmm_(own.T, exact - values)
        yield rounded


def _undoes(errors: Tensor, change: Tensor) -> bool:
    lost = errors * change
    by_chance = lost.norm()
    return bool(lost.sum() > max(LEAST_SHARE * change.square().sum(), LEAST_DEVIATIONS * by_chance))
