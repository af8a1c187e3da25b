"""What each of torch's operations and ours adds to a program.

A rule takes the tensors of the recorded call and returns the cells of its results.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_map_only

from vllm_plugin_lowbit import kernels
from vllm_plugin_lowbit.platform.plan.cells import Cells, UnplannableError
from vllm_plugin_lowbit.platform.plan.host import HostCall, Port
from vllm_plugin_lowbit.platform.plan.program import Op, Program
from vllm_plugin_lowbit.weight import QuantizedWeight

Tensor = torch.Tensor
Operand = Tensor | float

MOVES = {"cat", "clone", "concat", "contiguous", "flatten", "repeat", "reshape", "stack"}
CASTS = {"to", "_to_copy", "type_as"}
FLOATS = {torch.float32, torch.float16, torch.bfloat16}
INTEGERS = {torch.int32, torch.int64}
FUNCTIONS = {
    name: Op[name.upper()]
    for name in ("tanh", "sigmoid", "silu", "rsqrt", "sqrt", "exp", "log", "cos", "sin")
}
ARITHMETIC = {"add": Op.ADD, "sub": Op.SUBTRACT, "mul": Op.MULTIPLY, "div": Op.DIVIDE}
MAX_REPACKED = 1 << 22
COLLECTIVES = {"vllm::all_reduce", "vllm::all_gather"}


class Lowering:
    def __init__(self, cells: Cells, groups: Sequence[Sequence[Tensor]]) -> None:
        """Each of `groups` is the slots, query starts, lengths and block table of some layers."""
        self.cells = cells
        self.program = Program()
        self._groups = groups

    def lower(self, func: Any, args: tuple, kwargs: dict, result: Any) -> Any:
        """The cells of what a call returns or, if it works in place, of its first argument."""
        name = func.overloadpacket.__name__.removesuffix("_")
        if func.namespace == "lowbit" and (rule := getattr(self, f"_lowbit_{name}", None)):
            return rule(*args, **kwargs)
        if func.namespace == "aten":
            if name in MOVES:
                return func(*tree_map_only(Tensor, self.cells.of, args), **kwargs)
            if name in CASTS:
                return self._cast(args[0], result)
            if name == "copy":
                return self._cast(args[1], result).expand(result.shape)
            first = result[0] if isinstance(result, tuple) else result
            rule = self._aten_rule(name) if getattr(first, "dtype", None) in FLOATS else None
            if rule and (lowered := rule(*args, **kwargs)) is not None:
                return lowered
        return self._on_host(func, args, kwargs, result)

    def port(self, tensor: Tensor) -> tuple[int, Port]:
        """Where a whole tensor can be read from outside the plan."""
        dimension = self.cells.token_dimension(tensor.shape)
        address = self._address(self.cells.of(tensor).movedim(dimension, 0))
        return address, Port.of(tensor, dimension)

    def _aten_rule(self, name: str) -> Callable | None:
        """A rule returns None for arguments that it does not know."""
        if name in FUNCTIONS:
            return lambda x: self._map(FUNCTIONS[name], self.cells.of(x))
        if name in ARITHMETIC:
            return partial(self._arithmetic, ARITHMETIC[name])
        return getattr(self, f"_aten_{name.lstrip('_')}", None)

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

    def _cast(self, x: Tensor, result: Tensor) -> Tensor:
        """The plan keeps fp32 throughout, which also holds every id and position exactly."""
        if result.dtype not in (FLOATS if x.is_floating_point() else FLOATS | INTEGERS):
            raise UnplannableError(f"it converts {x.dtype} to {result.dtype}")
        return self.cells.of(x)

    def _arithmetic(self, op: Op, a: Operand, b: Operand, *more: Any, **options: Any) -> Any:
        return None if more or options else self._map(op, self.cells.of(a), self.cells.of(b))

    def _aten_neg(self, x: Tensor) -> Tensor:
        return self._arithmetic(Op.MULTIPLY, x, -1)

    def _aten_square(self, x: Tensor) -> Tensor:
        return self._arithmetic(Op.MULTIPLY, x, x)

    def _aten_relu(self, x: Tensor) -> Tensor:
        return self._arithmetic(Op.MAXIMUM, x, 0)

    def _aten_pow(self, x: Operand, power: Operand) -> Tensor | None:
        if isinstance(power, Tensor) or power not in (2, 3):
            return None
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
        if not _is_last(x, dims):
            return None
        sums = self._reduce(Op.SUM, self.cells.of(x))
        return sums if keep else sums[..., 0]

    def _aten_mean(self, x: Tensor, *args: Any, **options: Any) -> Tensor | None:
        sums = self._aten_sum(x, *args, **options)
        return None if sums is None else self._map(Op.DIVIDE, sums, self.cells.of(x.shape[-1]))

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

    def _aten_topk(self, x: Tensor, k: int, dim: int = -1, largest: bool = True, *_: Any) -> Any:
        if x.dim() != 2 or not largest or not _is_last(x, [dim]):
            return None
        return tuple(self._step("top_k", [x], [k, k], x.shape[1], k))

    def _aten_index_select(self, table: Tensor, dim: int, index: Tensor) -> Tensor | None:
        if self.cells.is_traced(table) or table.dim() != 2 or dim != 0 or table.stride(1) != 1:
            return None
        return self._step("lookup", [index], [table.shape[1]], table, table.shape[1])[0]

    def _aten_index(self, table: Tensor, indices: Sequence[Tensor | None]) -> Tensor | None:
        """Multimodal RoPE looks up several positions for each token."""
        index = indices[0] if len(indices) == 1 else None
        if index is None or index.shape[-1:] != (self.cells.tokens,) or index.dim() > 2:
            return None
        rows: Any = [self._aten_index_select(table, 0, line) for line in torch.atleast_2d(index)]
        return None if rows[0] is None else torch.stack(rows).view(*index.shape, -1)

    def _aten_embedding(self, table: Tensor, ids: Tensor, *_: Any) -> Tensor | None:
        rows = self._aten_index_select(table, 0, ids.view(-1))
        return None if rows is None else rows.view(*ids.shape, -1)

    def _aten_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        """A router that vLLM kept for itself is small enough to hold a second time, packed."""
        if x.dim() != 2 or weight.numel() > MAX_REPACKED or self.cells.is_traced(weight):
            return None
        return self._lowbit_linear(x, *kernels.pack(QuantizedWeight(weight.detach())), bias, False)

    def _lowbit_linear(self, x: Tensor, packed: Tensor, layout: Any, *settings: Any) -> Any:
        return self._step("linear", [x], [layout[0]], *self._fixed(packed, layout, *settings))[0]

    def _lowbit_embedding(self, ids: Tensor, packed: Tensor, layout: Any, _: Any) -> Tensor:
        return self._step("embedding", [ids.view(-1)], [layout[1]], packed, layout)[0]

    def _lowbit_adapter_product(self, x: Tensor, stacked: Tensor, slots: Tensor) -> Tensor:
        return self._step("adapter_product", [x, slots], [stacked.shape[2]], *self._fixed(stacked))[
            0
        ]

    def _lowbit_moe(self, x: Tensor, weights: Tensor, ids: Tensor, *experts: Any) -> Tensor:
        sizes = x.shape[1], ids.shape[1]
        return self._step("moe", [x, weights, ids], [x.shape[1]], *sizes, *experts)[0]

    def _lowbit_write_cache(
        self, cache: Tensor, keys: Tensor, values: Tensor | None, slots: Tensor
    ) -> None:
        if values is None:
            raise UnplannableError("it has latent attention")
        sizes = keys.shape[2], values.shape[2]
        self._step("cache_write", [keys, values], [], cache, self._group_with(slots), *sizes)

    def _lowbit_paged_attention(self, out: Tensor, query: Tensor, cache: Tensor, *rest: Any) -> Any:
        group, sizes = self._group_with(*rest[:3]), (*query.shape[1:], out.shape[2])
        settings = cache, group, *sizes, *self._fixed(*rest[3:])
        return self._step("attention", [query], [out[0].numel()], *settings)[0].view(out.shape)

    def _lowbit_gated_delta(self, out: Tensor, inputs: Tensor, gates: Tensor, *rest: Any) -> Tensor:
        settings = self._group_with(*rest[:3]), *self._fixed(*rest[3:])
        return self._step("gated_delta", [inputs, gates], [out.shape[1]], *settings)[0]

    def _group_with(self, *tensors: Tensor) -> int:
        for number, group in enumerate(self._groups):
            if all(any(tensor is member for member in group) for tensor in tensors):
                return number
        raise UnplannableError("its attention has a batch of its own")

    def _fixed(self, *settings: Any) -> tuple:
        if any(isinstance(x, Tensor) and self.cells.is_traced(x) for x in settings):
            raise UnplannableError("it computes a weight or a bias from its input")
        return settings

    def _on_host(self, func: Any, args: tuple, kwargs: dict, result: Any) -> Tensor:
        """PyTorch runs the call between two native segments."""
        is_pure = func.namespace == "aten" and not func._schema.is_mutable
        if not (is_pure or func.name() in COLLECTIVES) or getattr(result, "dtype", 0) not in FLOATS:
            raise UnplannableError(f"it calls {func}")
        leaves, structure = tree_flatten((args, kwargs))
        addresses = []
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor) and self.cells.is_traced(leaf):
                address, leaves[index] = self.port(leaf)
                addresses.append(address)
        dimension = self.cells.token_dimension(result.shape)
        call = HostCall(func, leaves, structure, Port.of(result, dimension))
        (out,) = self.program.add("host", addresses, [call.result.count], call)
        return self.cells.fresh(out, result.shape, dimension)


def _is_last(x: Tensor, dims: Sequence[int] | None) -> bool:
    return x.dim() > 1 and [dim % x.dim() for dim in dims or ()] == [x.dim() - 1]
