"""What a recorded call adds to a program: nothing, steps of our own, or a call to PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_map_only

from vllm_plugin_lowbit import kernels
from vllm_plugin_lowbit.step_plan.cells import Cells, UnplannableError
from vllm_plugin_lowbit.step_plan.host import HostCall, Port
from vllm_plugin_lowbit.step_plan.torch_rules import TorchRules
from vllm_plugin_lowbit.weight import FLOAT_DTYPES, QuantizedWeight

Tensor = torch.Tensor

MOVES = {"cat", "clone", "concat", "contiguous", "flatten", "repeat", "reshape", "stack"}
CASTS = {"to", "_to_copy", "type_as"}
INTEGERS = (torch.int32, torch.int64)
MAX_REPACKED = 1 << 22
MOE_SETTINGS = 12
COLLECTIVES = {"vllm::all_reduce", "vllm::all_gather"}


class Lowering(TorchRules):
    def __init__(self, cells: Cells, groups: Sequence[Sequence[Tensor]]) -> None:
        """Each of `groups` is the slots, query starts, lengths and block table of some layers."""
        super().__init__(cells)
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
            rule = self._aten_rule(name, getattr(first, "dtype", None))
            if rule and (lowered := rule(*args, **kwargs)) is not None:
                return lowered
        return self._on_host(func, args, kwargs, result)

    def _cast(self, x: Tensor, result: Tensor) -> Tensor:
        """The plan keeps fp32 throughout, which also holds every id and position exactly."""
        if result.dtype not in FLOAT_DTYPES + (() if x.is_floating_point() else INTEGERS):
            raise UnplannableError(f"it converts {x.dtype} to {result.dtype}")
        return self.cells.of(x)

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
        settings = self._fixed(*experts, None)[:MOE_SETTINGS]  # The dispatcher drops a default.
        return self._step("moe", [x, weights, ids], [x.shape[1]], *sizes, *settings)[0]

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
        if (
            not (is_pure or func.name() in COLLECTIVES)
            or getattr(result, "dtype", 0) not in FLOAT_DTYPES
        ):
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
