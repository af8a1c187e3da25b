"""Adds instructions to a program, and gives the cells of what they compute."""

from typing import Any

import numpy as np
import torch

from vllm_plugin_lowbit.step_plan.cells import Cells, UnplannableError, is_constant
from vllm_plugin_lowbit.step_plan.host import Port
from vllm_plugin_lowbit.step_plan.program import KINDS, Op, Program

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

    def probe(self, matrix: Tensor) -> None:
        """One that is constant, or is no matrix, gets a width of 0, and no instruction."""
        is_seen = self.cells.is_traced(matrix) and matrix.dim() == 2
        self.program.probes.append(width := matrix.shape[1] if is_seen else 0)
        if width:
            self._emit("probe", x=matrix, count=width)

    def _map(self, op: Op, *operands: Tensor) -> Tensor:
        operands = torch.broadcast_tensors(*operands)
        if self.cells.tokens in (shape := operands[0].shape):
            dimension = self.cells.token_dimension(shape)
            rows: list = [self.cells.common_row(x.movedim(dimension, 0)) for x in operands]
            if (
                all(row is not None for row in rows)
                and not is_constant(np.maximum.reduce(rows)).any()
            ):
                return self.cells.fresh(self.program.compute(op, *rows), shape, dimension)
        order = self.cells.order_by_token(*operands)  # Tokens have no dimension to themselves.
        out = self.program.compute(op, *(self.cells.row(x.flatten()[order]) for x in operands))
        return self.cells.fresh_in_order(out, order).view(shape)

    def _reduce(self, op: Op, x: Tensor) -> Tensor:
        """Over the last dimension, which stays with a size of 1."""
        lines = x.reshape(-1, x.shape[-1])
        order = self.cells.order_by_token(lines[:, 0])
        out = self.program.reduce(op, self.cells.row(lines[order]), x.shape[-1])
        return self.cells.fresh_in_order(out, order).view(*x.shape[:-1], 1)

    def _address(self, cells: Tensor) -> int:
        return self.program.contiguous(self.cells.row(cells))

    def _emit(self, name: str, **arguments: Any) -> list[Tensor]:
        """Adds an instruction, and returns [tokens, count] cells for each argument that it writes.

        Give a tensor with tokens first for each one that it reads, or None, and a count for each
        that it writes.
        """
        kind = KINDS[name]
        for each in kind.reads:
            given, arguments[each] = arguments[each], []
            if given is not None:
                self.cells.check_known(given)
                arguments[each].append(self._address(self.cells.of(given)))
        if any(torch.is_tensor(x) and self.cells.is_traced(x) for x in arguments.values()):
            raise UnplannableError("it computes a weight or a bias from its input")
        shapes = [torch.Size([self.cells.tokens, arguments[each]]) for each in kind.writes]
        return list(map(self.cells.fresh, self.program.add(name, **arguments), shapes))
