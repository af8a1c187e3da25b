"""Gives each of a program's values memory, which later values reuse."""

from bisect import bisect_right
from enum import IntEnum

from vllm_plugin_lowbit.step_plan.program import SLACK, Program

# The others write whole batches. A linear step still reads its inputs token by token.
TOKEN_STEPS = {"rows", "embedding", "lookup", "adapter_product", "top_k", "cache_write"}


class Space(IntEnum):
    """csrc/cpu/plan.h says what is kept and what is temporary."""

    CONSTANTS = 0
    KEPT = 1
    TEMPORARY = 2


class Placement:
    def __init__(self, program: Program) -> None:
        self.floats = {Space.KEPT: SLACK, Space.TEMPORARY: SLACK}
        self._starts = list(program.sizes)
        self._sizes = program.sizes
        self._places: dict[int, tuple[Space, int]] = {}
        self._live: set[int] = set()
        last_use, kept = self._lifetimes(program)
        for value in program.inputs:
            self._take(value, Space.KEPT)
        for index, step in enumerate(program.steps):
            for value in step.outputs:
                self._take(value, Space.KEPT if value in kept else Space.TEMPORARY)
            self._live = {value for value in self._live if last_use.get(value, 0) > index}
        # An odd number of cache lines, so that the rows of a batch do not share cache sets.
        self.floats[Space.KEPT] |= SLACK

    def locate(self, address: int) -> tuple[Space, int]:
        if address < 0:
            return Space.CONSTANTS, ~address
        value = self._value_at(address)
        space, offset = self._places[value]
        return space, offset + address - value

    def _value_at(self, address: int) -> int:
        return self._starts[bisect_right(self._starts, address) - 1]

    def _lifetimes(self, program: Program) -> tuple[dict[int, int], set[int]]:
        """The last step that reads each value, and the values that outlive a loop over tokens."""
        results = set(map(self._value_at, program.outputs))
        last_use: dict[int, int] = {}
        kept, written_in_this_loop = set(results), set[int]()
        for index, step in enumerate(program.steps):
            reads = {self._value_at(address) for address in step.inputs if address >= 0}
            last_use |= dict.fromkeys(reads, index)
            reads_by_token = step.kind in TOKEN_STEPS or step.kind == "linear"
            kept |= reads - written_in_this_loop if reads_by_token else reads
            if step.kind in TOKEN_STEPS:
                written_in_this_loop.update(step.outputs)
            else:
                kept.update(step.outputs)
                written_in_this_loop.clear()
        return last_use | dict.fromkeys(results, len(program.steps)), kept

    def _take(self, value: int, space: Space) -> None:
        taken = [(*self._places[other], self._sizes[other]) for other in self._live]
        offset, size = 0, self._sizes[value]
        for _, start, length in sorted(each for each in taken if each[0] == space):
            if offset + size <= start:
                break
            offset = start + length
        self._places[value] = space, offset
        self._live.add(value)
        self.floats[space] = max(self.floats[space], offset + size)
