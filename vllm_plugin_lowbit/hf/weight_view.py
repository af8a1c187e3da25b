"""What a packed layer gives as its `weight`."""

import functools
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from vllm_plugin_lowbit import kernels

FROZEN = (
    "A packed weight cannot be changed, so an adapter cannot be merged into it: rounding the sum "
    "to a few bits would lose most of the adapter. Keep the adapter apart, and serve it with "
    "--enable-lora."
)
_PROPERTIES = ("device", "dtype", "is_cuda", "is_meta", "layout", "ndim", "requires_grad", "shape")
_METHODS = ("__len__", "dim", "element_size", "is_floating_point", "numel", "size")
NEED_NO_VALUES = {
    *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(torch.Tensor, name) for name in _METHODS),
}


class WeightView(torch.Tensor):
    """A dequantized copy that is made only when its values are read.

    PEFT often asks a weight for its dtype and device, and TRL reads the head a few rows at a time.
    A write to `.data`, which is how libraries change a layer, is refused rather than lost.
    """

    _packed: kernels.PackedWeight
    _is_data: bool

    def __new__(
        cls, packed: kernels.PackedWeight, dtype: torch.dtype, is_data: bool = False
    ) -> "WeightView":
        shape, device = (packed.out_features, packed.in_features), packed.data.device
        view = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        view._packed, view._is_data = packed, is_data
        return view

    @property
    def data(self) -> torch.Tensor:
        return WeightView(self._packed, self.dtype, is_data=True)

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        raise RuntimeError(FROZEN)

    @functools.cached_property
    def _copy(self) -> torch.Tensor:
        return kernels.dequantize(self._packed, self.dtype)

    def __getitem__(self, index: Any) -> torch.Tensor:
        if not isinstance(index, slice) or "_copy" in vars(self):
            return self._copy[index]
        rows = torch.arange(len(self), device=self.device)[index]
        return kernels.embedding(rows, self._packed, self.dtype)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in NEED_NO_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if writes and args and isinstance(args[0], cls) and args[0]._is_data:
            raise RuntimeError(FROZEN)
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda view: view._copy, (args, kwargs or {}))
        return func(*args, **kwargs)
