"""A recording, built into native segments with PyTorch's calls between them."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from vllm_plugin_lowbit.kernels.cpu.library import native
from vllm_plugin_lowbit.kernels.cpu.memory import allocate
from vllm_plugin_lowbit.step_plan.allocation import Allocation
from vllm_plugin_lowbit.step_plan.host import CacheGroup
from vllm_plugin_lowbit.step_plan.program import SLACK, Instruction, Kind, Space
from vllm_plugin_lowbit.step_plan.recording import Recording

Tensor = torch.Tensor
Groups = Sequence[CacheGroup]
Probes = Tensor | None


class Plan:
    def __init__(self, recording: Recording, max_tokens: int) -> None:
        program = recording.program
        self._allocation = allocation = Allocation(program)
        width = allocation.floats[Space.KEPT]
        self.bytes_per_token = 4 * width
        self.work_in(allocate(max_tokens * self.bytes_per_token))
        self._native = native.Plan(
            program.constants + [0.0] * SLACK, width, allocation.floats[Space.TEMPORARY]
        )
        self._handle = self._native.new_handle()
        self._inputs = list(zip(recording.inputs, self._offsets(program.inputs), strict=True))
        self._outputs = list(zip(recording.outputs, self._offsets(program.outputs), strict=True))
        self.host_calls: list[str] = []
        self._between_segments: list[Callable[[Tensor, int], None]] = []
        tail = _start_of_tail([instruction.kind for instruction in program.instructions])
        for part in (program.instructions[:tail], program.instructions[tail:]):
            for instruction in part:
                self._add(instruction)
            self._native.end_segment()

    def work_in(self, memory: Tensor) -> None:
        """Bytes for a whole number of tokens. Plans that never run at once can share them."""
        self._arena = memory.view(-1, self.bytes_per_token).view(torch.float32)

    def run(
        self, inputs: Sequence[Tensor], groups: Groups = (), wanted: Tensor | None = None
    ) -> list[Tensor]:
        """`wanted` has each sequence's last tokens. The results are then zero for all others."""
        tokens = self._run_body(inputs, groups)
        if wanted is None:
            return self._run_tail(tokens, groups)
        return self._run_tail_for(wanted, tokens, groups)

    def fill_caches(self, inputs: Sequence[Tensor], groups: Groups) -> None:
        """Does only as much as later tokens need of these."""
        self._run_body(inputs, groups)

    def run_for_check(
        self, inputs: Sequence[Tensor], groups: Groups, wanted: Tensor, probes: Tensor
    ) -> tuple[list[Tensor], list[Tensor]]:
        """What `run` gives with `wanted` and without it, from one pass. Also fills `probes`."""
        tokens = self._run_body(inputs, groups, probes)
        before_tail = self._arena[:tokens].clone()
        some = self._run_tail_for(wanted, tokens, groups)
        self._arena[:tokens] = before_tail
        return some, self._run_tail(tokens, groups, probes)

    def _run_body(self, inputs: Sequence[Tensor], groups: Groups, probes: Probes = None) -> int:
        tokens = inputs[0].shape[self._inputs[0][0].token_dimension]
        for (port, offset), tensor in zip(self._inputs, inputs, strict=True):
            port.view(self._arena, offset, tokens).copy_(tensor)
        for segment, host_call in enumerate(self._between_segments):
            self._run_segment(segment, tokens, groups, probes)
            host_call(self._arena, tokens)
        self._run_segment(len(self.host_calls), tokens, groups, probes)
        return tokens

    def _run_tail(self, tokens: int, groups: Groups, probes: Probes = None) -> list[Tensor]:
        self._run_segment(len(self.host_calls) + 1, tokens, groups, probes)
        return [port.read(self._arena, offset, tokens) for port, offset in self._outputs]

    def _run_tail_for(self, wanted: Tensor, tokens: int, groups: Groups) -> list[Tensor]:
        self._arena[: len(wanted)] = self._arena[wanted]
        results = self._run_tail(len(wanted), [group.last_tokens(wanted) for group in groups])
        return [
            _spread(result, port.token_dimension, wanted, tokens)
            for result, (port, _) in zip(results, self._outputs, strict=True)
        ]

    def _run_segment(self, segment: int, tokens: int, groups: Groups, probes: Probes) -> None:
        batch = [tensor for group in groups for tensor in group]
        torch.ops.lowbit_plan.run.default(self._handle, segment, self._arena, tokens, batch, probes)

    def _add(self, instruction: Instruction) -> None:
        kind, addresses, settings = instruction
        places = {
            name: list(map(self._allocation.locate, each)) for name, each in addresses.items()
        }
        self._native.add(kind, **places, **{name: self._kept(x) for name, x in settings.items()})
        if call := settings.get("call"):
            offsets = self._offsets(instruction.inputs), *self._offsets(instruction.outputs)
            self._between_segments.append(partial(call.run, *offsets))
            self.host_calls.append(str(call.func))

    def _offsets(self, addresses: Sequence[int]) -> list[int]:
        return [self._allocation.locate(address)[1] for address in addresses]

    def _kept(self, setting: object) -> object:
        if isinstance(setting, Tensor):  # Detached, in case the model swaps its memory.
            return torch.ops.lowbit_plan.keep.default(self._handle, setting.detach())
        return setting


def _start_of_tail(kinds: Sequence[Kind]) -> int:
    """From there on no token leaves anything for another, so unwanted ones can be dropped."""
    start = max((i + 1 for i, kind in enumerate(kinds) if kind.needs_every_token), default=0)
    if start and kinds[start - 1].writes_by_token:
        # Temporary values would be lost at a cut, and none lives across work on the whole batch.
        while start < len(kinds) and kinds[start].reads_by_token:
            start += 1
    return start


def _spread(rows: Tensor, dimension: int, places: Tensor, count: int) -> Tensor:
    shape = (*rows.shape[:dimension], count, *rows.shape[dimension + 1 :])
    return rows.new_zeros(shape).index_copy_(dimension, places, rows)
