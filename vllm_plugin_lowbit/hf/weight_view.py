"""What a packed layer gives as its `weight`."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from vllm_plugin_lowbit import kernels

FROZEN = (
    "A packed weight cannot be changed, so an adapter cannot be merged into it: rounding the sum "
    "to a few bits would lose most of the adapter. Keep the adapter apart, and serve it with "
    "--enable-lora. For a copy that can be changed, call weight.clone()."
)
_PROPERTIES = ("device", "dtype", "is_cuda", "is_meta", "layout", "ndim", "requires_grad", "shape")
_METHODS = ("__len__", "dim", "element_size", "is_floating_point", "numel", "size")
NEED_NO_VALUES = {
    *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(torch.Tensor, name) for name in _METHODS),
}

_is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]


class ReadOnly(torch.Tensor):
    """Dequantized values, or a view of them, that stand for a weight. A write would be lost."""

    _refused: list[Any]  # The writes that have spoiled these values, shared by all views of them.

    @staticmethod
    def of(values: torch.Tensor, refused: list[Any]) -> "ReadOnly":
        guarded = values.as_subclass(ReadOnly)
        guarded._refused = refused
        return guarded

    def __deepcopy__(self, memo: dict) -> torch.Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == torch.Tensor.data.__set__:  # type: ignore[attr-defined]
            raise RuntimeError(FROZEN)
        return _call_without_writing(func, args, kwargs or {})


class WeightView(torch.Tensor):
    """A dequantized copy that is made only when its values are read.

    PEFT often asks a weight for its dtype and device, and TRL reads the head a few rows at a time.
    """

    _packed: kernels.PackedWeight
    _replace: Callable[[torch.Tensor], None]
    _kept: ReadOnly | None = None

    def __new__(
        cls,
        packed: kernels.PackedWeight,
        dtype: torch.dtype,
        replace: Callable[[torch.Tensor], None],
    ) -> "WeightView":
        """`replace` is given whatever is assigned to `.data`."""
        shape, device = (packed.out_features, packed.in_features), packed.data.device
        view = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        view._packed, view._replace = packed, replace
        return view

    @property
    def data(self) -> torch.Tensor:
        return self

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        self._replace(values)

    def requires_grad_(self, mode: bool = True) -> "WeightView":
        if mode:
            raise RuntimeError(FROZEN)
        return self

    @property
    def _copy(self) -> ReadOnly:
        if self._kept is None or self._kept._refused:
            with torch.inference_mode(False):  # Or writes to it would not be counted.
                self._kept = ReadOnly.of(kernels.dequantize(self._packed, self.dtype), [])
        return self._kept

    def __getitem__(self, index: Any) -> torch.Tensor:
        if not isinstance(index, slice) or self._kept is not None:
            return self._copy[index]
        with torch.inference_mode(False):
            rows = torch.arange(len(self), device=self.device)[index]
            return ReadOnly.of(kernels.embedding(rows, self._packed, self.dtype), [])

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in NEED_NO_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        if func == torch.Tensor.requires_grad.__set__:  # type: ignore[attr-defined]
            return args[0].requires_grad_(args[1])
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _call_without_writing(func, args, kwargs or {})


def _call_without_writing(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Writes have too many spellings to list, but torch counts them all in a tensor's version."""
    args, kwargs = tree_map_only(WeightView, lambda view: view._copy, (args, kwargs))
    guarded = [each for each in tree_leaves((args, kwargs)) if isinstance(each, ReadOnly)]
    with torch._C.DisableTorchFunctionSubclass():
        versions = [_version(each) for each in guarded]
        result = func(*args, **kwargs)
        if versions != [_version(each) for each in guarded]:
            for each in guarded:
                each._refused.append(func)
            raise RuntimeError(FROZEN)
        if func in (torch.Tensor.numpy, torch.Tensor.__array__):
            result.flags.writeable = False

        def guard_alias(tensor: torch.Tensor) -> torch.Tensor:
            bases = [each for each in guarded if _is_alias_of(tensor, each)]
            return ReadOnly.of(tensor, bases[0]._refused) if bases else tensor

        return tree_map_only(torch.Tensor, guard_alias, result)


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
