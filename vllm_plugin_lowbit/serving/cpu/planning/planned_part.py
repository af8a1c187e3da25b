"""A plan for a part of a model that has no cache: an encoder's layers, or a block of a tower."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from vllm_plugin_lowbit.kernels.cpu.memory import allocate
from vllm_plugin_lowbit.serving.cpu.attention.encoder import trying
from vllm_plugin_lowbit.step_plan import CacheGroup, Plan, Trial, make_plan

Tensor = torch.Tensor
Shape = tuple[int, ...]
RUN_TOKENS = 2048  # Whole sequences run this many at a time, which bounds the buffers.


class SharedMemory:
    """For all the plans of one model. It grows to what the longest sequence has needed."""

    def __init__(self) -> None:
        self._bytes = torch.empty(0, dtype=torch.uint8)

    def take(self, count: int) -> Tensor:
        if len(self._bytes) < count:
            self._bytes = allocate(count)
        return self._bytes[:count]


class Call:
    """A function's arguments or results, in which each tensor has a row for each token."""

    def __init__(self, tree: Any, tokens: Shape) -> None:
        """`tokens` is how tensors begin, such as (images, patches). They may leave out a 1."""
        leaves, self._structure = tree_flatten(tree)
        self._others = [None if torch.is_tensor(leaf) else [leaf] for leaf in leaves]
        self._leads = []
        self.rows: list[Tensor] = []
        for tensor in filter(torch.is_tensor, leaves):
            lead = tokens if tensor.shape[: len(tokens)] == tokens else (math.prod(tokens),)
            self._leads.append(len(lead))
            self.rows.append(tensor.reshape(math.prod(tokens), *tensor.shape[len(lead) :]))

    def form(self) -> tuple[TreeSpec, list, list, list]:
        """All but the tensors' values and the number of tokens."""
        kinds = [(each.shape[1:], each.dtype) for each in self.rows]
        return self._structure, self._others, self._leads, kinds

    def with_rows(self, rows: list[Tensor], tokens: Shape) -> Any:
        shaped = (
            each.view(*tokens, *each.shape[1:]) if lead > 1 else each
            for each, lead in zip(rows, self._leads, strict=True)
        )
        leaves = [next(shaped) if other is None else other[0] for other in self._others]
        return tree_unflatten(leaves, self._structure)


class PlannedPart:
    """It is recorded on the first tokens of a real call, and then serves all calls of that form."""

    def __init__(
        self,
        module: torch.nn.Module,
        function: Callable,
        example: Call,
        tokens: Shape,
        memory: SharedMemory,
    ) -> None:
        self._form, self._memory = example.form(), memory

        def trial(count: int) -> Trial:
            starts = torch.tensor([0, count], dtype=torch.int32)
            longest = max(range(len(tokens)), key=lambda index: (tokens[index] > 1, index))
            shape = tuple(count if index == longest else 1 for index in range(len(tokens)))

            def forward(*rows: Tensor) -> list[Tensor]:
                args, kwargs = example.with_rows(list(rows), shape)
                with trying(starts):
                    self._results = Call(function(*args, **kwargs), shape)
                return self._results.rows

            inputs = [each[torch.arange(count) % len(each)] for each in example.rows]
            return Trial(forward, inputs, [CacheGroup.without_cache(starts)])

        self.plan: Plan = make_plan(trial, module, max_tokens=0)

    def takes(self, call: Call) -> bool:
        return call.form() == self._form

    def run(self, call: Call, tokens: Shape, starts: Tensor) -> Any:
        pieces = []
        for own in _runs(starts.tolist()):
            self.plan.work_in(self._memory.take((own[-1] - own[0]) * self.plan.bytes_per_token))
            group = CacheGroup.without_cache(torch.tensor(own, dtype=torch.int32) - own[0])
            pieces.append(self.plan.run([each[own[0] : own[-1]] for each in call.rows], [group]))
        rows = [torch.cat(each) if each[1:] else each[0] for each in zip(*pieces, strict=True)]
        return self._results.with_rows(rows, tokens)


def _runs(starts: list[int]) -> list[list[int]]:
    runs = [starts[:2]]
    for end in starts[2:]:
        if end - runs[-1][0] > RUN_TOKENS:
            runs.append([runs[-1][-1]])
        runs[-1].append(end)
    return [run for run in runs if run[-1] > run[0]]
