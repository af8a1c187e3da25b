"""vLLM's kernels pass the same self-check as ours, once for each kind and shape of layer."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from vllm_plugin_lowbit.kernels.gpu import probes

_verdicts: dict[tuple[str, str], bool] = {}


class StockLayer(torch.nn.Module):
    """It holds weights in the layout of one of vLLM's kernels. It is no part of the model."""

    parts: Any  # What it is made from.
    name: str
    description: str  # With the name, it settles what the kernel does.
    device: torch.device

    def load(self) -> None:
        """Takes the weights to the GPU, and repacks them."""
        raise NotImplementedError

    def check(self) -> None:
        raise NotImplementedError


Layer = TypeVar("Layer", bound=StockLayer)


def first_that_works(candidates: Iterable[Layer]) -> Layer | None:
    for layer in candidates:
        key = layer.name, layer.description
        steps: list[Callable[[], None]] = [layer.load, *[layer.check] * (key not in _verdicts)]
        if _verdicts.get(key, True):
            tried = (probes.passes(s, layer.name, layer.device, layer.description) for s in steps)
            _verdicts[key] = all(tried)
            if _verdicts[key]:
                del layer.parts  # Only the kernel's own layout is kept.
                return layer
    return None
