"""The empty parameters through which vLLM hands over a checkpoint's tensors."""

from collections.abc import Callable

import torch


class Placeholder(torch.nn.Parameter):
    weight_loader: Callable
    outputs_along: int | None
    was_asked_for_output_dim = False
    quant_method = "block"  # Makes vLLM turn the scales of stacked experts as it turns the weights.

    @property
    def output_dim(self) -> int | None:
        """Models that reorder a layer's outputs while loading ask where to find them."""
        self.was_asked_for_output_dim = True
        return self.outputs_along

    def may_be_scrambled(self, tensor: torch.Tensor) -> bool:
        """Whether the model reordered packed words as if their rows were the outputs."""
        is_transposed = self.outputs_along == 1 and not tensor.is_floating_point()
        return is_transposed and not self.was_asked_for_output_dim and not stored_name(tensor)


def remember_name(tensor: torch.Tensor, name: str) -> None:
    """On the storage, so that the name survives a `detach()` but no change of the values."""
    vars(tensor.untyped_storage()).setdefault("lowbit_names", {})[_place(tensor)] = name


def stored_name(tensor: torch.Tensor) -> str | None:
    return vars(tensor.untyped_storage()).get("lowbit_names", {}).get(_place(tensor))


def _place(tensor: torch.Tensor) -> tuple:
    return tensor.data_ptr(), tensor.shape, tensor.stride()
