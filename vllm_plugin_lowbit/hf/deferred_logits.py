"""Logits that are computed only when they are read, or else a few tokens at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from vllm_plugin_lowbit.hf.weight_view import NEED_NO_VALUES

Head = Callable[[Tensor], Tensor]
# What models do to their logits after the head, such as capping them.
ELEMENTWISE = {"div", "mul", "__truediv__", "__mul__", "__rmul__", "tanh", "float"}

_deferred_from: ContextVar[int | None] = ContextVar("deferred_from", default=None)


class DeferredLogits(Tensor):
    """Stands for `head(hidden)`, with its gradient. Any use but an elementwise one computes it."""

    hidden: Tensor
    head: Head
    computed: Tensor | None = None

    def read(self) -> Tensor:
        if self.computed is None:
            with torch.set_grad_enabled(self.requires_grad):
                self.computed = self.head(self.hidden)
        return self.computed

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in NEED_NO_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        if func.__name__ in ELEMENTWISE and not kwargs and is_deferred(args[0]):
            logits, *numbers = args
            if all(isinstance(each, int | float) for each in numbers):
                head, dtype = (
                    logits.head,
                    torch.float32 if func.__name__ == "float" else logits.dtype,
                )
                return _Deferral.apply(
                    logits.hidden, lambda rows: func(head(rows), *numbers), logits.shape, dtype
                )
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, cls.read, (args, kwargs or {}))
        return func(*args, **kwargs)


class _Deferral(torch.autograd.Function):
    """Its backward pass is for other autograd functions, which take the stand-in as it is."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Head, shape: Any, dtype: torch.dtype) -> Tensor:
        logits = Tensor._make_wrapper_subclass(
            DeferredLogits, shape, dtype=dtype, device=hidden.device
        )
        ctx.hidden, ctx.head = logits.hidden, logits.head = hidden, head
        return logits

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        again = torch.is_grad_enabled()
        with torch.enable_grad():
            logits = ctx.head(ctx.hidden)
        return *torch.autograd.grad(logits, ctx.hidden, grad, create_graph=again), None, None, None


def is_deferred(logits: object) -> bool:
    """Once they are computed, they may have been written to."""
    return isinstance(logits, DeferredLogits) and logits.computed is None


def allow_deferring(head: torch.nn.Module) -> None:
    head.forward = partial(_forward, head)


@contextmanager
def deferring(fewest: int) -> Iterator[None]:
    """Meanwhile, such a head defers `fewest` logits or more, unless it is being trained."""
    earlier = _deferred_from.set(fewest)
    try:
        yield
    finally:
        _deferred_from.reset(earlier)


def _forward(head: Any, hidden: Tensor) -> Tensor:
    multiply = partial(type(head).forward, head)
    fewest = None if torch.compiler.is_compiling() else _deferred_from.get()
    if fewest is None or any(each.requires_grad for each in head.parameters()):
        return multiply(hidden)
    shape, device = torch.Size((*hidden.shape[:-1], len(head.weight))), hidden.device.type
    if shape.numel() < fewest:
        return multiply(hidden)
    is_cast, narrow = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
    as_now = torch.autocast(device, narrow, is_cast)(multiply)
    return _Deferral.apply(hidden, as_now, shape, narrow if is_cast else hidden.dtype)
