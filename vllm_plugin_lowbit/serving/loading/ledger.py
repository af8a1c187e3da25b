"""Follows each stored tensor through a model's loading code, to learn which ones it drops.

Every family loads in its own way, and what it returns names its parameters, not the stored tensors.
So each tensor carries its name, whatever is computed from it inherits that, and it counts as used
once it is written somewhere or reaches one of our layers.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from vllm_plugin_lowbit.formats.base import Tensors
from vllm_plugin_lowbit.serving.loading.placeholder import Placeholder

SOURCES = "lowbit_sources"
# These take values out of torch's sight.
ESCAPES = {"item", "tolist", "numpy", "__array__", "__float__", "__int__"}


class Destination(NamedTuple):
    layer: torch.nn.Module
    shard: tuple  # What followed the tensor in the call of the layer's loader.


class Ledger(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.unused: set[str] = set()
        self.biases: dict[str, torch.Tensor] = {}  # What becomes of one depends on its values.
        self.destinations: dict[str, Destination] = {}  # By the layer's name in the checkpoint.

    def enter(self, tensors: Tensors) -> Iterator[tuple[str, torch.Tensor]]:
        remaining = iter(tensors)
        while True:
            with torch._C.DisableTorchFunction():  # Watching makes each call slower.
                if (stored := next(remaining, None)) is None:
                    return
                name, tensor = stored
                self.unused.add(name)
                if name.endswith(".bias") and tensor.dim() == 1:
                    self.biases[name] = tensor.clone()
            vars(tensor)[SOURCES] = frozenset([name])
            yield stored

    @contextlib.contextmanager
    def watching(self, model: torch.nn.Module) -> Iterator[None]:
        owners = {
            placeholder: layer
            for layer in reversed(list(model.modules()))
            for placeholder in layer.parameters(recurse=False)
            if isinstance(placeholder, Placeholder) and hasattr(placeholder, "weight_loader")
        }
        with contextlib.ExitStack() as restore:
            for placeholder, layer in owners.items():
                receive = placeholder.weight_loader
                restore.callback(setattr, placeholder, "weight_loader", receive)
                placeholder.weight_loader = self._receiving(receive, layer)
            with self:
                yield
        for layer in model.modules():  # Some keep a stored tensor itself.
            self.unused -= _sources_of([*vars(layer).values(), *layer.buffers(recurse=False)])

    def __torch_function__(
        self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not (sources := _sources_of([*args, *kwargs.values()])):
            return result
        name = getattr(func, "__name__", "")
        if name in ESCAPES or "out" in kwargs or (result is None and name != "__get__"):
            self.unused -= sources
        elif name.endswith("_") and args and result is args[0] and not _sources_of([result]):
            self.unused -= sources  # In place, and not into another stored tensor.
        else:
            for tensor in _tensors_in([result]):
                vars(tensor)[SOURCES] = sources
        return result

    def _receiving(self, receive: Callable, layer: torch.nn.Module) -> Callable:
        @functools.wraps(receive)
        def noting(*args: Any, **kwargs: Any) -> Any:
            sources = _sources_of([*args[1:], kwargs.get("loaded_weight")])
            self.unused -= sources
            for name in sources:
                self.destinations[name.rpartition(".")[0]] = Destination(layer, args[2:])
            with torch._C.DisableTorchFunction():
                return receive(*args, **kwargs)

        return noting


def _tensors_in(values: Iterable[object]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)


def _sources_of(values: Iterable[object]) -> frozenset[str]:
    return frozenset().union(*(vars(tensor).get(SOURCES, ()) for tensor in _tensors_in(values)))
