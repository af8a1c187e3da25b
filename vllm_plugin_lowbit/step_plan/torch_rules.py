"""torch's arithmetic, logic and look-ups as instructions of a program.

A rule takes the tensors of the recorded call and returns the cells of its results, or None for
arguments that it does not know.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from vllm_plugin_lowbit.step_plan.emitter import Emitter
from vllm_plugin_lowbit.step_plan.program import Op
from vllm_plugin_lowbit.weight import FLOAT_DTYPES

Tensor = torch.Tensor
Operand = Tensor | float

FUNCTIONS = {
    name: getattr(Op, name.upper())
    for name in ("tanh", "sigmoid", "silu", "rsqrt", "sqrt", "exp", "log", "cos", "sin")
}
ARITHMETIC = {"add": Op.ADD, "sub": Op.SUBTRACT, "mul": Op.MULTIPLY, "div": Op.DIVIDE}
# The operation, and the order of its operands.
COMPARISONS = {
    "lt": (Op.LESS, 1),
    "le": (Op.AT_MOST, 1),
    "gt": (Op.LESS, -1),
    "ge": (Op.AT_MOST, -1),
}
# These only choose or count, so fp32 holds their integer results exactly.
LOGIC = {*COMPARISONS, "bitwise_not", "logical_and", "one_hot", "sum", "where"}


class TorchRules(Emitter):
    def _aten_rule(self, name: str, dtype: torch.dtype | None) -> Callable | None:
        if dtype not in FLOAT_DTYPES and name not in LOGIC:
            return None
        if name in FUNCTIONS:
            return lambda x: self._map(FUNCTIONS[name], self.cells.of(x))
        if name in ARITHMETIC:
            return partial(self._arithmetic, ARITHMETIC[name])
        if name in COMPARISONS:
            op, order = COMPARISONS[name]
            return lambda *operands: self._arithmetic(op, *operands[::order])
        return getattr(self, f"_aten_{name.lstrip('_')}", None)

    def _arithmetic(self, op: Op, a: Operand, b: Operand, *more: Any, **options: Any) -> Any:
        return None if more or options else self._map(op, self.cells.of(a), self.cells.of(b))

    def _aten_repeat_interleave(self, x: Tensor, repeats: Any, *rest: Any) -> Tensor | None:
        is_fixed = isinstance(repeats, int)
        return self.cells.of(x).repeat_interleave(repeats, *rest) if is_fixed else None

    def _aten_neg(self, x: Tensor) -> Tensor:
        return self._arithmetic(Op.MULTIPLY, x, -1)

    def _aten_square(self, x: Tensor) -> Tensor:
        return self._arithmetic(Op.MULTIPLY, x, x)

    def _aten_relu(self, x: Tensor) -> Tensor:
        return self._arithmetic(Op.MAXIMUM, x, 0)

    def _aten_pow(self, x: Operand, power: Operand) -> Tensor | None:
        if isinstance(power, Tensor) or power not in (-0.5, 2, 3):
            return None
        if power == -0.5:
            return self._map(Op.RSQRT, self.cells.of(x))
        square = self._arithmetic(Op.MULTIPLY, x, x)
        return square if power == 2 else self._map(Op.MULTIPLY, square, self.cells.of(x))

    def _aten_gelu(self, x: Tensor, approximate: str = "none") -> Tensor:
        return self._map(Op.GELU if approximate == "none" else Op.GELU_TANH, self.cells.of(x))

    def _aten_clamp(self, x: Tensor, low: Any = None, high: Any = None) -> Tensor:
        cells = self.cells.of(x)
        for op, bound in ((Op.MAXIMUM, low), (Op.MINIMUM, high)):
            cells = cells if bound is None else self._map(op, cells, self.cells.of(bound))
        return cells

    def _aten_sum(self, x: Tensor, dims: Any = None, keep: bool = False, **_: Any) -> Any:
        if x.dim() < 2 or len(dims or ()) != 1 or x.shape[dims[0]] == self.cells.tokens:
            return None
        sums = self._reduce(Op.SUM, self.cells.of(x).movedim(dims[0], -1))
        return sums.movedim(-1, dims[0]) if keep else sums[..., 0]

    def _aten_mean(self, x: Tensor, *args: Any, **options: Any) -> Tensor | None:
        if (sums := self._aten_sum(x, *args, **options)) is None:
            return None
        return self._map(Op.DIVIDE, sums, self.cells.of(x.numel() // sums.numel()))

    def _exponentials(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The largest value of each line, the exponentials of what is left, and their sum."""
        largest = self._reduce(Op.LARGEST, self.cells.of(x))
        powers = self._map(Op.EXP, self._map(Op.SUBTRACT, self.cells.of(x), largest))
        return largest, powers, self._reduce(Op.SUM, powers)

    def _aten_softmax(self, x: Tensor, dim: int, *_: Any) -> Tensor | None:
        return self._map(Op.DIVIDE, *self._exponentials(x)[1:]) if _is_last(x, [dim]) else None

    def _aten_logsumexp(self, x: Tensor, dims: Any, keep: bool = False) -> Tensor | None:
        if not _is_last(x, dims):
            return None
        largest, _, sums = self._exponentials(x)
        result = self._map(Op.ADD, self._map(Op.LOG, sums), largest)
        return result if keep else result[..., 0]

    def _aten_layer_norm(
        self, x: Tensor, shape: Sequence[int], weight: Any = None, bias: Any = None, *rest: Any
    ) -> Tensor | None:
        if len(shape) != 1:
            return None
        count, eps = map(self.cells.of, (shape[0], rest[0] if rest else 1e-5))

        def mean(cells: Tensor) -> Tensor:
            return self._map(Op.DIVIDE, self._reduce(Op.SUM, cells), count)

        centred = self._map(Op.SUBTRACT, self.cells.of(x), mean(self.cells.of(x)))
        variance = self._map(Op.ADD, mean(self._map(Op.MULTIPLY, centred, centred)), eps)
        cells = self._map(Op.MULTIPLY, centred, self._map(Op.RSQRT, variance))
        for op, factor in ((Op.MULTIPLY, weight), (Op.ADD, bias)):
            cells = cells if factor is None else self._map(op, cells, self.cells.of(factor))
        return cells

    def _aten_topk(self, x: Tensor, k: int, dim: int = -1, largest: bool = True, *_: Any) -> Any:
        if x.dim() > 3 or not largest or not _is_last(x, [dim]):
            return None
        if x.dim() == 2:
            return self._emit("top_k", x=x, values=k, indices=k, count=x.shape[1], k=k)
        groups = [self._aten_topk(group, k) for group in x.unbind(1)]
        return [torch.stack(each, 1) for each in zip(*groups, strict=True)]

    def _aten_max(self, x: Tensor, dim: Any = None, keep: bool = False) -> Any:
        found = self._aten_topk(x, 1, dim) if isinstance(dim, int) else None
        return found and [each if keep else each[..., 0] for each in found]

    def _aten_index_select(self, table: Tensor, dim: int, index: Tensor) -> Tensor | None:
        if self.cells.is_traced(table) or table.dim() != 2 or dim != 0 or table.stride(1) != 1:
            return None
        columns = table.shape[1]
        return self._emit("lookup", index=index, table=table, columns=columns, out=columns)[0]

    def _aten_index(self, table: Tensor, indices: Sequence[Tensor | None]) -> Tensor | None:
        """Multimodal RoPE and some routers look up several rows for each token."""
        index = indices[0] if len(indices) == 1 else None
        if index is None or index.dtype == torch.bool or index.dim() > 2 or table.dim() > 2:
            return None
        dimension, matrix = self.cells.token_dimension(index.shape), table.view(len(table), -1)
        lines = torch.atleast_2d(index.movedim(dimension, -1))
        rows: Any = [self._aten_index_select(matrix, 0, line) for line in lines]
        if rows[0] is None:
            return None
        return torch.stack(rows, 1 - dimension).view(*index.shape, *table.shape[1:])

    def _aten_embedding(self, table: Tensor, ids: Tensor, *_: Any) -> Tensor | None:
        rows = self._aten_index_select(table, 0, ids.view(-1))
        return None if rows is None else rows.view(*ids.shape, -1)

    def _aten_logical_and(self, a: Tensor, b: Tensor) -> Tensor:
        first = self._map(Op.KEEP, self.cells.of(1), self.cells.of(a))
        return self._map(Op.KEEP, first, self.cells.of(b))

    def _aten_where(self, holds: Tensor, a: Operand, b: Operand) -> Tensor:
        if not self.cells.is_traced(holds):
            return torch.where(holds, self.cells.of(a), self.cells.of(b))
        return self._either(*map(self.cells.of, (holds, a, b)))

    def _either(self, holds: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """Of cells, where `holds` is 1 or 0."""
        fails = self._map(Op.SUBTRACT, self.cells.of(1), holds)
        return self._map(Op.ADD, self._map(Op.KEEP, a, holds), self._map(Op.KEEP, b, fails))

    def _aten_masked_fill(self, x: Tensor, holds: Tensor, value: Operand) -> Tensor:
        return self._aten_where(holds, value, x)

    def _aten_bitwise_not(self, x: Tensor) -> Tensor | None:
        return self._arithmetic(Op.SUBTRACT, 1, x) if x.dtype == torch.bool else None

    def _aten_one_hot(self, ids: Tensor, count: int = -1) -> Tensor | None:
        if count < 0:
            return None
        own, all_ids = self.cells.of(ids)[..., None], self.cells.of(torch.arange(count))
        at_most, at_least = self._map(Op.AT_MOST, own, all_ids), self._map(Op.AT_MOST, all_ids, own)
        return self._map(Op.MULTIPLY, at_most, at_least)

    def _aten_gather(self, x: Tensor, dim: int, ids: Tensor) -> Tensor | None:
        if not _is_last(x, [dim]) or x.shape[:-1] != ids.shape[:-1]:
            return None
        is_chosen: Any = self._aten_one_hot(ids, x.shape[-1])
        chosen = self._map(Op.KEEP, self.cells.of(x)[..., None, :], is_chosen)
        return self._reduce(Op.SUM, chosen)[..., 0]

    def _aten_scatter(self, x: Tensor, dim: int, ids: Tensor, value: Operand) -> Tensor | None:
        if isinstance(value, Tensor) or not _is_last(x, [dim]) or x.shape[:-1] != ids.shape[:-1]:
            return None
        is_chosen: Any = self._aten_one_hot(ids, x.shape[-1])
        holds = self._reduce(Op.LARGEST, is_chosen.mT)[..., 0]
        return self._either(holds, self.cells.of(value), self.cells.of(x))


def _is_last(x: Tensor, dims: Sequence[int] | None) -> bool:
    return x.dim() > 1 and [dim % x.dim() for dim in dims or ()] == [x.dim() - 1]
