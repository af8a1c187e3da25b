"""Gives each of a program's values memory, which later values reuse. csrc/cpu/plan.h says where."""

from bisect import bisect_right

from vllm_plugin_lowbit.step_plan.program import SLACK, Program, Space


class Allocation:
    def __init__(self, program: Program) -> None:
        self.floats = {Space.KEPT: SLACK, Space.TEMPORARY: SLACK}
        self._starts = list(program.sizes)
        self._sizes = program.sizes
        self._places: dict[int, tuple[Space, int]] = {}
        self._live: set[int] = set()
        last_use, kept = self._lifetimes(program)
        for value in program.inputs:
            self._take(value, Space.KEPT)
        for index, instruction in enumerate(program.instructions):
            for value in instruction.outputs:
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
        """The last reader of each value, and the values that outlive a loop over tokens."""
        results = set(map(self._value_at, program.outputs))
        last_use: dict[int, int] = {}
        kept, written_in_this_loop = set(results), set[int]()
        for index, instruction in enumerate(program.instructions):
            reads = {self._value_at(address) for address in instruction.inputs if address >= 0}
            last_use |= dict.fromkeys(reads, index)
            kept |= reads - written_in_this_loop if instruction.kind.reads_by_token else reads
            if instruction.kind.writes_by_token:
                written_in_this_loop.update(instruction.outputs)
            else:
                kept.update(instruction.outputs)
                written_in_this_loop.clear()
        return last_use | dict.fromkeys(results, len(program.instructions)), kept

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
