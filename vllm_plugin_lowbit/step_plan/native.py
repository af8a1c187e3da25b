"""A recording, built into native segments with PyTorch's calls between them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from vllm_plugin_lowbit.kernels.cpu.library import native
from vllm_plugin_lowbit.kernels.cpu.memory import allocate
from vllm_plugin_lowbit.step_plan.host import HostCall
from vllm_plugin_lowbit.step_plan.placement import Placement, Space
from vllm_plugin_lowbit.step_plan.program import SLACK, Step
from vllm_plugin_lowbit.step_plan.recording import Recording

NEEDS_EVERY_TOKEN = {"cache_write", "gated_delta", "host"}


class _HostStep(NamedTuple):
    call: HostCall
    inputs: list[int]
    output: int


class Plan:
    def __init__(self, recording: Recording, max_tokens: int) -> None:
        program = recording.program
        self._placement = placement = Placement(program)
        width = placement.floats[Space.KEPT]
        self._arena = allocate(max_tokens * width * 4).view(torch.float32).view(-1, width)
        self._native = native.Plan(
            program.constants + [0.0] * SLACK, width, placement.floats[Space.TEMPORARY]
        )
        self._handle = self._native.new_handle()
        self._inputs = list(zip(recording.inputs, self._offsets(program.inputs), strict=True))
        self._outputs = list(zip(recording.outputs, self._offsets(program.outputs), strict=True))
        tail = _start_of_tail([step.kind for step in program.steps])
        self._body: list[int | _HostStep] = []
        for step in program.steps[:tail]:
            self._add(step)
        self._body.append(self._native.end_segment())
        for step in program.steps[tail:]:
            self._add(step)
        self._tail = self._native.end_segment()

    @property
    def host_calls(self) -> list[str]:
        return [str(part.call.func) for part in self._body if isinstance(part, _HostStep)]

    def run(
        self,
        inputs: Sequence[torch.Tensor],
        groups: Sequence[Sequence[torch.Tensor]] = (),
        wanted: torch.Tensor | None = None,
    ) -> list[torch.Tensor]:
        """`wanted` has each sequence's last token. The results are then zero for all others."""
        arena, handle = self._arena, self._handle
        tokens = inputs[0].shape[self._inputs[0][0].token_dimension]
        for (port, offset), tensor in zip(self._inputs, inputs, strict=True):
            port.view(arena, offset, tokens).copy_(tensor)
        batch = [tensor for group in groups for tensor in group]
        for part in self._body:
            if isinstance(part, _HostStep):
                part.call.run(arena, part.inputs, part.output, tokens)
            else:
                torch.ops.lowbit_plan.run.default(handle, part, arena, tokens, batch)
        count = tokens if wanted is None else len(wanted)
        if wanted is not None:
            arena[:count] = arena[wanted]
            batch = [tensor for group in groups for tensor in _last_tokens(wanted, *group)]
        torch.ops.lowbit_plan.run.default(handle, self._tail, arena, count, batch)
        results = [port.read(arena, offset, count) for port, offset in self._outputs]
        if wanted is None:
            return results
        return [
            _spread(result, port.token_dimension, wanted, tokens)
            for result, (port, _) in zip(results, self._outputs, strict=True)
        ]

    def _add(self, step: Step) -> None:
        if step.kind == "host":
            call = _HostStep(
                step.settings[0], self._offsets(step.inputs), *self._offsets(step.outputs)
            )
            self._body += [self._native.end_segment(), call]
            return
        inputs, outputs = (
            [offset * 4 + space for space, offset in map(self._placement.locate, addresses)]
            for addresses in (step.inputs, step.outputs)
        )
        getattr(self._native, step.kind)(inputs, outputs, *map(self._kept, step.settings))

    def _offsets(self, addresses: Sequence[int]) -> list[int]:
        return [self._placement.locate(address)[1] for address in addresses]

    def _kept(self, setting: Any) -> Any:
        if isinstance(setting, torch.Tensor):  # Detached, in case the model swaps its memory.
            return torch.ops.lowbit_plan.keep.default(self._handle, setting.detach())
        return setting


def _start_of_tail(kinds: Sequence[str]) -> int:
    """From there on no token leaves anything for another, so unwanted ones can be dropped."""
    start = max((i + 1 for i, kind in enumerate(kinds) if kind in NEEDS_EVERY_TOKEN), default=0)
    if start and kinds[start - 1] == "cache_write":
        # Temporary values would be lost at a cut, and none lives across an attention.
        return [*kinds, "attention"].index("attention", start)
    return start


def _last_tokens(
    wanted: torch.Tensor, slots: torch.Tensor, query_starts: torch.Tensor, *tables: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    """A group as it would be in a step that decodes `wanted`."""
    if wanted.tolist() != (query_starts[1:] - 1).tolist():
        raise ValueError("wanted must hold the last token of each sequence")
    return slots[wanted], torch.arange(len(query_starts), dtype=query_starts.dtype), *tables


def _spread(rows: torch.Tensor, dimension: int, places: torch.Tensor, count: int) -> torch.Tensor:
    shape = (*rows.shape[:dimension], count, *rows.shape[dimension + 1 :])
    return rows.new_zeros(shape).index_copy_(dimension, places, rows)
