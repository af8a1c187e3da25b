"""Adds steps to a program, and gives the cells of what they compute."""

from typing import Any

import torch

from vllm_plugin_lowbit.step_plan.cells import Cells
from vllm_plugin_lowbit.step_plan.host import Port
from vllm_plugin_lowbit.step_plan.program import Op, Program

Tensor = torch.Tensor


class Emitter:
    def __init__(self, cells: Cells) -> None:
        self.cells = cells
        self.program = Program()

    def port(self, tensor: Tensor) -> tuple[int, Port]:
        """Where a whole tensor can be read from outside the plan."""
        dimension = self.cells.token_dimension(tensor.shape)
        address = self._address(self.cells.of(tensor).movedim(dimension, 0))
        return address, Port.of(tensor, dimension)

    def _map(self, op: Op, *operands: Tensor) -> Tensor:
        operands = torch.broadcast_tensors(*operands)
        order = self.cells.order_by_token(*operands)
        out = self.program.compute(op, *(self.cells.row(x.flatten()[order]) for x in operands))
        return self.cells.fresh_in_order(out, order).view(operands[0].shape)

    def _reduce(self, op: Op, x: Tensor) -> Tensor:
        """Over the last dimension, which stays with a size of 1."""
        lines = x.reshape(-1, x.shape[-1])
        order = self.cells.order_by_token(lines[:, 0])
        out = self.program.reduce(op, self.cells.row(lines[order]), x.shape[-1])
        return self.cells.fresh_in_order(out, order).view(*x.shape[:-1], 1)

    def _address(self, cells: Tensor) -> int:
        return self.program.contiguous(self.cells.row(cells))

    def _step(self, kind: str, inputs: list[Tensor], counts: list[int], *settings: Any) -> list:
        """Adds a step on tensors with tokens first, and returns [tokens, count] cells."""
        for tensor in inputs:
            self.cells.check_known(tensor)
        addresses = [self._address(self.cells.of(tensor)) for tensor in inputs]
        outputs = self.program.add(kind, addresses, counts, *settings)
        shapes = (torch.Size([self.cells.tokens, count]) for count in counts)
        return list(map(self.cells.fresh, outputs, shapes))
