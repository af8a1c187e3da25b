"""A linear layer on a packed weight."""

import torch

from vllm_plugin_lowbit import kernels
from vllm_plugin_lowbit.kernels.dense import Activations
from vllm_plugin_lowbit.weight import QuantizedWeight


class PackedLinear(torch.nn.Linear):
    """For inference. The packed bytes are no part of `state_dict`, and stay on their device."""

    data: torch.Tensor
    like: torch.Tensor

    def __init__(
        self,
        weight: QuantizedWeight,
        bias: torch.nn.Parameter | None = None,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        activations: Activations = "auto",
    ) -> None:
        torch.nn.Module.__init__(self)
        self.out_features, self.in_features = weight.out_features, weight.in_features
        self.scheme, self.activations = weight.scheme, activations
        packed = kernels.pack(weight, device)
        self._layout, self._device = packed.layout, packed.data.device
        self.register_buffer("data", packed.data, persistent=False)
        # Follows `.to(dtype)`, which leaves the bytes alone.
        self.register_buffer(
            "like", torch.empty(0, dtype=dtype, device=self._device), persistent=False
        )
        self.register_parameter("bias", bias)
        kernels.self_check(packed, self.like.dtype, activations=activations)

    @property
    def packed(self) -> kernels.PackedWeight:
        if self.data.device.type != self._device.type:
            raise RuntimeError(
                f"This layer was packed for {self._device.type} and moved to {self.data.device}. "
                "Load the model again with that device."
            )
        return kernels.PackedWeight(self.data, self._layout)

    @property
    def weight(self) -> torch.Tensor:  # type: ignore[override]
        """A dequantized copy, for modules such as `MultiheadAttention` that multiply by it."""
        return kernels.dequantize(self.packed, self.like.dtype)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return kernels.linear(input, self.packed, self.bias, activations=self.activations)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self.scheme}"
