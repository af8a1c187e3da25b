"""Runs a function eagerly, and writes down a program that does the same for any batch.

Like vLLM's own compilation, it assumes that the function's Python takes the same path, or one
with the same result, whatever the number of tokens.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from vllm_plugin_lowbit.step_plan.cells import Cells, UnplannableError, share_memory
from vllm_plugin_lowbit.step_plan.host import CacheGroup, Port
from vllm_plugin_lowbit.step_plan.lowering import Lowering, by_name
from vllm_plugin_lowbit.step_plan.program import Program

# These read a tensor's shape alone.
FACTORIES = {"empty_like", "zeros_like", "ones_like", "full_like"} | {
    f"new_{kind}" for kind in ("empty", "zeros", "ones", "full")
}
# These let values out without calling an operator.
ESCAPES = {torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__, torch.Tensor.data_ptr}
# The check of a plan compares the last result of each of these.
PROBED = {"lowbit::linear", "lowbit::moe", "lowbit::shared_moe", "aten::topk"}


class Trial(NamedTuple):
    """One call of the function to plan. Each input and result has a dimension of tokens."""

    function: Callable[..., torch.Tensor | Sequence[torch.Tensor]]
    inputs: Sequence[torch.Tensor]
    groups: Sequence[CacheGroup] = ()  # With a KV cache: one sequence, in blocks that hold nothing.


class Recording(NamedTuple):
    program: Program
    inputs: list[Port]
    outputs: list[Port]

    def matches(self, other: "Recording") -> bool:
        return self[1:] == other[1:] and self.program.matches(other.program)


def record(trial: Trial, tokens: int, constants: Iterable[torch.Tensor]) -> Recording:
    """The function always runs to its end, since other ranks may be waiting for it."""
    inputs = [tensor.clone() for tensor in trial.inputs]
    recorder = _Recorder(Lowering(Cells(tokens, constants), trial.groups))
    ports = [recorder.add_input(tensor) for tensor in inputs]
    with _Escapes(recorder), recorder:
        results = tensors_in(trial.function(*inputs))
    if recorder.failure is not None:
        raise UnplannableError(recorder.failure)
    program = recorder.lowering.program
    outputs = [recorder.lowering.port(result) for result in results]
    program.outputs = [address for address, _ in outputs]
    return Recording(program, ports, [port for _, port in outputs])


def tensors_in(tree: Any) -> list[torch.Tensor]:
    if isinstance(tree, list | tuple | dict):
        parts = tree.values() if isinstance(tree, dict) else tree
        return [tensor for part in parts for tensor in tensors_in(part)]
    return [tree] if isinstance(tree, torch.Tensor) else []


class _Recorder(TorchDispatchMode):
    def __init__(self, lowering: Lowering) -> None:
        super().__init__()
        self.lowering = lowering
        self.cells = lowering.cells
        self.failure: str | None = None

    def add_input(self, tensor: torch.Tensor) -> Port:
        port = Port.of(tensor, self.cells.token_dimension(tensor.shape))
        address = self.lowering.program.new_value(port.count)
        self.lowering.program.inputs.append(address)
        self.cells.assign(tensor, self.cells.fresh(address, tensor.shape, port.token_dimension))
        return port

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = tensors_in((args, kwargs))
        is_traced = any(map(self.cells.is_traced, tensors))
        if is_traced and func._schema.is_mutable and self.cells.was_made(tensors[0]):
            self.cells.trace(tensors[0])  # While it still holds its old values.
        result = func(*args, **kwargs)
        if self.failure is None:
            try:
                self._follow(func, args, kwargs, result, is_traced)
            except UnplannableError as reason:
                self.failure = str(reason)
            except (TypeError, ValueError, RuntimeError, IndexError):
                self.failure = f"it calls {func} in an unusual way"
        return result

    def _follow(self, func: Any, args: tuple, kwargs: dict, result: Any, is_traced: bool) -> None:
        tensors, results = tensors_in((args, kwargs)), tensors_in(result)
        name, is_ours = func.overloadpacket.__name__, func.namespace == "lowbit"
        if func._schema.is_mutable:
            if not is_ours and ("out" in kwargs or not self.cells.was_made(tensors[0])):
                raise UnplannableError(f"it keeps state, with {func}")
            results = tensors[:1]
        elif func.namespace == "aten" and _are_views(results, tensors) and name != "lift_fresh":
            return
        may_draw = torch.Tag.nondeterministic_seeded in func.tags
        if may_draw and by_name(func, args, kwargs).get("dropout_p") != 0:
            raise UnplannableError(f"it draws random numbers, with {func}")
        if not is_ours and name not in FACTORIES and name != "lift_fresh":
            for tensor in tensors:
                self.cells.check_known(tensor)
        if not is_traced or name in FACTORIES:
            for tensor in results:
                self.cells.note_made(tensor)
        elif (lowered := self.lowering.lower(func, args, kwargs, result)) is not None:
            for tensor, cells in zip(results, tensors_in(lowered), strict=True):
                self.cells.assign(tensor, cells)
        if func.name() in PROBED:
            self.lowering.probe(results[-1])


def _are_views(results: list[torch.Tensor], arguments: list[torch.Tensor]) -> bool:
    return bool(results and arguments) and all(
        share_memory(result, arguments[0]) and result.dtype == arguments[0].dtype
        for result in results
    )


class _Escapes(TorchFunctionMode):
    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in ESCAPES:
            self._recorder.failure = self._recorder.failure or f"it calls {func.__name__}"
        return func(*args, **(kwargs or {}))
