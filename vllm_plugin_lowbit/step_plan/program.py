"""The steps of a plan, on addresses that are each written once.

A row is the addresses that an operand has for any one token. Constants have negative ones.
"""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from vllm_plugin_lowbit.step_plan.cells import constant_values, is_constant
from vllm_plugin_lowbit.weight import ceil_div

SLACK = 16  # csrc/cpu/row_ops.h explains it, and has the operations in this order.
Op = IntEnum(
    "Op",
    "COPY ADD SUBTRACT MULTIPLY DIVIDE MAXIMUM MINIMUM LESS AT_MOST KEEP TANH SIGMOID SILU GELU "
    "GELU_TANH RSQRT SQRT EXP LOG COS SIN SUM LARGEST",
    start=0,
)


class Step(NamedTuple):
    kind: str  # A method of the native Plan, or "host".
    inputs: list[int]
    outputs: list[int]
    settings: tuple


@dataclass
class Program:
    steps: list[Step] = field(default_factory=list)
    sizes: dict[int, int] = field(default_factory=dict)  # Of each value, by its first address.
    constants: list[float] = field(default_factory=list)
    inputs: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    _next_address: int = 0

    def new_value(self, count: int) -> int:
        address = self._next_address
        self.sizes[address] = ceil_div(count, SLACK) * SLACK + SLACK
        self._next_address += self.sizes[address]
        return address

    def add(self, kind: str, inputs: list[int], counts: list[int], *settings: Any) -> list[int]:
        outputs = [self.new_value(count) for count in counts]
        self.steps.append(Step(kind, inputs, outputs, settings))
        return outputs

    def compute(self, op: Op, left: np.ndarray, right: np.ndarray | None = None) -> int:
        """The first address of an elementwise result."""
        rows = [self._with_constants_stored(row) for row in (left, right) if row is not None]
        starts, counts, repeats = _runs(rows[0], rows[-1])
        inputs = np.stack([rows[0][starts], rows[-1][starts]], axis=1).ravel()
        inputs = np.where(inputs < 0, ~(inputs - _STORED), inputs)
        return self.add("rows", inputs.tolist(), [len(left)], op, counts, repeats)[0]

    def reduce(self, op: Op, row: np.ndarray, length: int) -> int:
        """Gives one result for every `length` values."""
        starts = range(first := self.contiguous(row), first + len(row), length)
        inputs = [start for start in starts for _ in ("left", "right")]
        count = len(starts)
        return self.add("rows", inputs, [count], op, [length] * count, [0] * count)[0]

    def contiguous(self, row: np.ndarray) -> int:
        """The first address of the row, or of a copy if its values lie apart."""
        if is_constant(row).any() or (np.diff(row) != 1).any():
            return self.compute(Op.COPY, row)
        return int(row[0])

    def _with_constants_stored(self, row: np.ndarray) -> np.ndarray:
        constant = is_constant(row)
        if not constant.any():
            return row
        cells = row[constant]
        distinct = cells[:1] if (cells == cells[0]).all() else cells
        stored = row.copy()
        stored[constant] = _STORED + len(self.constants) + np.arange(len(distinct))
        self.constants += constant_values(distinct).tolist()
        return stored

    def matches(self, other: "Program") -> bool:
        mine, theirs = (
            tree_leaves([[step.settings for step in each.steps], torch.tensor(each.constants)])
            for each in (self, other)
        )
        return (
            [step[:3] for step in self.steps] == [step[:3] for step in other.steps]
            and (self.sizes, self.outputs) == (other.sizes, other.outputs)
            and len(mine) == len(theirs)
            and all(map(_equal, mine, theirs))
        )


# While runs are sought, constants count upwards from here, like other values.
_STORED = -(1 << 40)


def _runs(left: np.ndarray, right: np.ndarray) -> tuple[list[int], list[int], list[int]]:
    """Cuts two rows wherever either stops counting up or repeating: starts, counts and repeats."""
    moves = np.diff(np.stack([left, right]))
    regular = ((moves == 0) | (moves == 1)).all(0)
    kinds = np.append(np.where(regular, (moves[0] == 0) + 2 * (moves[1] == 0), -1), -1)
    ends = np.append(np.flatnonzero(np.diff(kinds)) + 1, len(left) - 1)
    starts, counts, repeats, start = [], [], [], 0
    while start < len(left):
        kind = int(kinds[start])
        last = start if kind < 0 else int(ends[np.searchsorted(ends, start, side="right")])
        starts.append(start)
        counts.append(last + 1 - start)
        repeats.append(max(kind, 0))
        start = last + 1
    return starts, counts, repeats


def _equal(a: Any, b: Any) -> bool:
    if torch.is_tensor(a) and torch.is_tensor(b):
        return a.is_set_to(b) or torch.equal(a, b)
    return type(a) is type(b) and a == b
