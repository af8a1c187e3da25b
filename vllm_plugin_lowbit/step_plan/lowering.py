"""What a recorded call adds to a program: nothing, instructions, or a call to PyTorch.

The rule for torch.ops.lowbit.NAME is `_lowbit_NAME`. It gets the operator's arguments by their
names, and passes on those that the instruction takes as they are.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_flatten, tree_map_only

from vllm_plugin_lowbit import kernels
from vllm_plugin_lowbit.kernels.operators import shape_of
from vllm_plugin_lowbit.step_plan.cells import Cells, UnplannableError
from vllm_plugin_lowbit.step_plan.host import CacheGroup, HostCall, Port
from vllm_plugin_lowbit.step_plan.program import Op
from vllm_plugin_lowbit.step_plan.torch_rules import TorchRules
from vllm_plugin_lowbit.weight import FLOAT_DTYPES, QuantizedWeight

Tensor = torch.Tensor

MOVES = {"cat", "clone", "concat", "contiguous", "flatten", "repeat", "reshape", "stack"}
CASTS = {"to", "_to_copy", "type_as"}
INTEGERS = (torch.int32, torch.int64)
MAX_REPACKED = 1 << 22
COLLECTIVES = {"vllm::all_reduce", "vllm::all_gather"}


def by_name(func: OpOverload, args: tuple, kwargs: dict) -> dict[str, Any]:
    defaults = {each.name: each.default_value for each in func._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


class Lowering(TorchRules):
    def __init__(self, cells: Cells, groups: Sequence[CacheGroup]) -> None:
        super().__init__(cells)
        self._groups = groups

    def lower(self, func: OpOverload, args: tuple, kwargs: dict, result: Any) -> Any:
        """The cells of what a call returns or, if it works in place, of its first argument."""
        name = func.overloadpacket.__name__.removesuffix("_")
        if func.namespace == "lowbit" and (rule := getattr(self, f"_lowbit_{name}", None)):
            return rule(**by_name(func, args, kwargs))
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
        """Between instructions every value is fp32, which holds every id and position exactly."""
        if result.dtype == torch.bool:
            return self._map(Op.KEEP, self.cells.of(1), self.cells.of(x))
        if result.dtype not in FLOAT_DTYPES + (() if x.is_floating_point() else INTEGERS):
            raise UnplannableError(f"it converts {x.dtype} to {result.dtype}")
        return self.cells.of(x)

    def _aten_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        """A router that vLLM kept for itself is small enough to hold a second time, packed."""
        if x.dim() != 2 or weight.numel() > MAX_REPACKED or self.cells.is_traced(weight):
            return None
        packed, layout = kernels.pack(QuantizedWeight(weight.detach()))
        settings = {"packed": packed, "bias": bias, "quantize_activations": False}
        return self._lowbit_linear(layout, x=x, **settings)[0]

    def _lowbit_linear(self, layout: Sequence[int], **rest: Any) -> list[Tensor]:
        rows, _ = shape_of(layout)
        return self._emit("linear", out=rows, layout=layout, **rest)

    def _lowbit_embedding(self, ids: Tensor, layout: Sequence[int], **rest: Any) -> list[Tensor]:
        _, columns = shape_of(layout)
        return self._emit("embedding", ids=ids.view(-1), out=columns, layout=layout, **rest)

    def _lowbit_adapter_product(self, stacked: Tensor, **rest: Any) -> list[Tensor]:
        return self._emit("adapter_product", out=stacked.shape[2], stacked=stacked, **rest)

    def _lowbit_moe(self, x: Tensor, topk_ids: Tensor, **rest: Any) -> list[Tensor]:
        sizes = {"out": x.shape[1], "hidden": x.shape[1], "chosen": topk_ids.shape[1]}
        return self._emit("moe", x=x, topk_ids=topk_ids, **sizes, **rest)

    def _lowbit_shared_moe(self, **arguments: Any) -> list[Tensor]:
        return self._lowbit_moe(**arguments, biases=None)

    def _lowbit_write_cache(self, keys: Tensor, values: Tensor | None, **rest: Any) -> None:
        values = keys if values is None else values
        sizes = {"key_size": keys.shape[2], "value_size": values.shape[2]}
        self._emit("cache_write", keys=keys, values=values, **sizes, **self._with_group(rest))

    def _lowbit_paged_attention(self, out: Tensor, query: Tensor, **rest: Any) -> Tensor:
        if not (sees_images := rest["last_visible"] is not None):
            del rest["last_visible"]
        _, heads, value_size = out.shape
        sizes = {"heads": heads, "key_size": query.shape[2], "value_size": value_size}
        settings = sizes | self._with_group(rest) | {"sees_images": sees_images}
        (cells,) = self._emit("attention", query=query, out=heads * value_size, **settings)
        return cells.view(out.shape)

    def _lowbit_encoder_attention(self, out: Tensor, **rest: Any) -> Tensor:
        (_, heads, value_size), (_, key_heads, key_size) = out.shape, rest["keys"].shape
        sizes = {"heads": heads, "key_heads": key_heads, "key_size": key_size}
        sizes |= {"value_size": value_size, "out": heads * value_size}
        return self._emit("encoder_attention", **sizes, **self._with_group(rest))[0].view(out.shape)

    def _lowbit_latent_attention(self, out: Tensor, chosen: Tensor | None, **rest: Any) -> Tensor:
        sizes = {"out": out[0].numel(), "most_chosen": 0 if chosen is None else chosen.shape[1]}
        (cells,) = self._emit("latent_attention", chosen=chosen, **sizes, **self._with_group(rest))
        return cells.view(out.shape)

    def _lowbit_choose_keys(self, chosen: Tensor, query: Tensor, **rest: Any) -> list[Tensor]:
        count = chosen.shape[1]
        sizes = {"chosen": count, "most_chosen": count, "heads": query.shape[1]}
        return self._emit("choose_keys", query=query, **sizes, **self._with_group(rest))

    def _lowbit_recur(self, out: Tensor, **rest: Any) -> list[Tensor]:
        return self._emit("recurrence", out=out.shape[1], **self._with_group(rest))

    def _with_group(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """A group's tensors change at every step, so an instruction takes its number instead."""
        own = {name: arguments.pop(name) for name in CacheGroup._fields if name in arguments}
        for number, group in enumerate(self._groups):
            if all(getattr(group, name) is tensor for name, tensor in own.items()):
                return arguments | {"group": number}
        raise UnplannableError("its attention has a batch of its own")

    def _on_host(self, func: OpOverload, args: tuple, kwargs: dict, result: Any) -> Tensor:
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
        (out,) = self.program.add("host", arguments=addresses, out=call.result.count, call=call)
        return self.cells.fresh(out, result.shape, dimension)
