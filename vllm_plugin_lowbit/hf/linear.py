"""A linear layer on a packed weight."""

import torch

from vllm_plugin_lowbit import kernels
from vllm_plugin_lowbit.hf.packed_module import PackedMatrix
from vllm_plugin_lowbit.options import Activations
from vllm_plugin_lowbit.weight import QuantizedWeight


class PackedLinear(PackedMatrix, torch.nn.Linear):  # type: ignore[override]
    """Its weight is frozen. Gradients pass to its input and its bias."""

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
        self.hold_matrix(kernels.pack(weight, device), dtype)
        self.register_parameter("bias", bias)
        kernels.self_check(self.packed, self.like.dtype, activations=activations)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        packed = self.packed
        if torch.is_autocast_enabled(input.device.type):
            input = input.to(torch.get_autocast_dtype(input.device.type))
        return kernels.linear(input, packed, self.bias, activations=self.activations)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self.scheme}"
