"""The instructions of a plan, on addresses that are each written once.

A row is the addresses that an operand has for any one token. Constants have negative ones.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from vllm_plugin_lowbit.kernels.cpu.library import native
from vllm_plugin_lowbit.step_plan.cells import constant_values, is_constant
from vllm_plugin_lowbit.weight import ceil_div

# csrc/bindings/plan_builder.cpp exports these, and plan_instructions.cpp declares each kind.
KINDS, SLACK = native.KINDS, native.ROW_SLACK
Kind = native.Kind
Op = native.RowOp
Space = native.Space


class Instruction(NamedTuple):
    kind: Kind
    addresses: dict[str, list[int]]  # Of each argument that it reads or writes.
    settings: dict[str, Any]  # Its other arguments.

    @property
    def inputs(self) -> list[int]:
        return [address for name in self.kind.reads for address in self.addresses[name]]

    @property
    def outputs(self) -> list[int]:
        return [address for name in self.kind.writes for address in self.addresses[name]]


@dataclass
class Program:
    instructions: list[Instruction] = field(default_factory=list)
    sizes: dict[int, int] = field(default_factory=dict)  # Of each value, by its first address.
    constants: list[float] = field(default_factory=list)
    inputs: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    probes: list[int] = field(default_factory=list)  # The width of each.
    _next_address: int = 0

    def new_value(self, count: int) -> int:
        address = self._next_address
        self.sizes[address] = ceil_div(count, SLACK) * SLACK + SLACK
        self._next_address += self.sizes[address]
        return address

    def add(self, name: str, **arguments: Any) -> list[int]:
        """Takes addresses for what it reads and a count for what it writes, which it returns."""
        kind = KINDS[name]
        reads = {each: arguments.pop(each) for each in kind.reads}
        writes = {each: [self.new_value(arguments.pop(each))] for each in kind.writes}
        self.instructions.append(Instruction(kind, reads | writes, arguments))
        return self.instructions[-1].outputs

    def compute(self, op: Op, left: np.ndarray, right: np.ndarray | None = None) -> int:
        """The first address of an elementwise result."""
        rows = [self._with_constants_stored(row) for row in (left, right) if row is not None]
        starts, counts, repeats = _runs(rows[0], rows[-1])
        firsts = np.stack([rows[0][starts], rows[-1][starts]])
        lefts, rights = np.where(firsts < 0, ~(firsts - _STORED), firsts).tolist()
        runs = {"left": lefts, "right": rights, "counts": counts, "repeats": repeats}
        return self.add("rows", op=op, out=len(left), **runs)[0]

    def reduce(self, op: Op, row: np.ndarray, length: int) -> int:
        """Gives one result for every `length` values."""
        starts = list(range(first := self.contiguous(row), first + len(row), length))
        runs = {"counts": [length] * len(starts), "repeats": [0] * len(starts)}
        return self.add("rows", op=op, left=starts, right=starts, out=len(starts), **runs)[0]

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
        def compared(program: Program) -> list:
            places = [(each.kind, each.addresses) for each in program.instructions]
            return [places, program.sizes, program.outputs, np.array(program.constants).tobytes()]

        settings = ([each.settings for each in one.instructions] for one in (self, other))
        return compared(self) == compared(other) and _equal(*settings)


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
    if type(a) is not type(b):
        return False
    if isinstance(a, dict):
        return _equal(list(a.items()), list(b.items()))
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(_equal, a, b))
    return a == b
