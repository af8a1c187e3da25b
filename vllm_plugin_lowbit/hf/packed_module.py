"""What the layers with packed weights share."""

from typing import Any

import torch

from vllm_plugin_lowbit import kernels
from vllm_plugin_lowbit.hf.weight_view import FROZEN, WeightView


class PackedModule(torch.nn.Module):
    """The packed bytes are no part of `state_dict`, and stay on their kind of device."""

    def hold(self, name: str, tensor: torch.Tensor) -> None:
        self.register_buffer(name, tensor, persistent=False)
        self._device = tensor.device

    def held(self, name: str) -> torch.Tensor:
        tensor = getattr(self, name)
        if tensor.device.type != self._device.type:
            raise RuntimeError(
                f"This layer was packed for {self._device.type} and moved to {tensor.device}. "
                "Load the model again with that device."
            )
        return tensor


class PackedMatrix(PackedModule):
    data: torch.Tensor
    like: torch.Tensor

    def hold_matrix(self, packed: kernels.PackedWeight, dtype: torch.dtype | None) -> None:
        self._layout = packed.layout
        self.hold("data", packed.data)
        # Follows `.to(dtype)`, which leaves the bytes alone.
        self.hold("like", torch.empty(0, dtype=dtype, device=packed.data.device))

    @property
    def packed(self) -> kernels.PackedWeight:
        return kernels.PackedWeight(self.held("data"), self._layout)

    @property
    def weight(self) -> torch.Tensor:
        """A dequantized copy, for modules such as `MultiheadAttention` that multiply by it."""
        return WeightView(self.packed, self.like.dtype, self.replace_values)

    def replace_values(self, values: torch.Tensor) -> None:
        raise RuntimeError(FROZEN)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise RuntimeError(FROZEN)
        super().__setattr__(name, value)
