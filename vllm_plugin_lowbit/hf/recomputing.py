"""Halves what a gated MLP keeps for the backward pass.

Autograd would keep the gate, its activation, the other projection and their product. The activation
and the product take little time to compute again, and come out with the same bits.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# By the name of an autograd node, how to get its result from the inputs that it has saved.
RECIPES: dict[str, Callable[[Any], Tensor]] = {
    "SiluBackward0": lambda node: functional.silu(node._saved_self),
    "GeluBackward0": lambda node: functional.gelu(
        node._saved_self, approximate=node._saved_approximate
    ),
    "MulBackward0": lambda node: node._saved_self * node._saved_other,
}


def recompute_activations(model: torch.nn.Module) -> None:
    for layer in model.modules():
        if type(layer).__name__.endswith("MLP"):
            layer.forward = partial(_forward, layer)


def _forward(layer: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    forward = partial(type(layer).forward, layer, *args, **kwargs)
    if torch.compiler.is_compiling() or not torch.is_grad_enabled() or _is_saving_taken():
        return forward()
    with torch.autograd.graph.saved_tensors_hooks(_recipe_for, lambda recipe: recipe()):
        return forward()


def _is_saving_taken() -> bool:
    """Gradient checkpointing has hooks of its own, and `torch.func` allows none."""
    state: Any = torch._C._autograd
    has_hooks = state._top_saved_tensors_default_hooks(True) is not None
    return has_hooks or not state._saved_tensors_hooks_is_enabled()


def _recipe_for(tensor: Tensor) -> Callable[[], Tensor]:
    whole = tensor if tensor._base is None else tensor._base
    node, layout = whole.grad_fn, (tensor.shape, tensor.stride(), tensor.storage_offset())
    if not node or node.name() not in RECIPES or not whole.is_contiguous() or whole._version:
        return tensor.detach().detach
    # A product saves an input only if the other one needs a gradient.
    if all(source for source, _ in node.next_functions):
        return partial(_recomputed, node, layout)
    return tensor.detach().detach


@torch.no_grad()
def _recomputed(node: Any, layout: tuple) -> Tensor:
    return RECIPES[node.name()](node).contiguous().as_strided(*layout)
