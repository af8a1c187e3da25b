"""Linear layers and embeddings on packed weights, and what they share with packed experts."""

from typing import Any

import torch

from vllm_plugin_lowbit import kernels
from vllm_plugin_lowbit.hf.weight_view import FROZEN, WeightView
from vllm_plugin_lowbit.options import Activations
from vllm_plugin_lowbit.weight import QuantizedWeight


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


class PackedEmbedding(PackedMatrix, torch.nn.Embedding):  # type: ignore[override]
    def __init__(
        self, original: torch.nn.Embedding, packed: kernels.PackedWeight, dtype: torch.dtype
    ) -> None:
        torch.nn.Module.__init__(self)
        for name in torch.nn.Embedding.__constants__:
            setattr(self, name, getattr(original, name))
        self.hold_matrix(packed, dtype)
        scale = getattr(original, "embed_scale", None)  # Gemma's.
        self.embed_scale = None if scale is None else float(scale)

    @staticmethod
    def can_replace(layer: torch.nn.Module) -> bool:
        is_scaled = type(layer).__name__.endswith("ScaledWordEmbedding")
        return type(layer) is torch.nn.Embedding or is_scaled

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        rows = kernels.embedding(input, self.packed, self.like.dtype)
        return _scaled(rows, self.embed_scale)

    def replace_values(self, values: torch.Tensor) -> None:
        """`resize_token_embeddings` assigns another number of rows, and keeps using this layer."""
        if values.shape[1:] != (self.embedding_dim,) or len(values) == self.packed.out_features:
            return super().replace_values(values)
        del self.data, self.like
        self.__class__ = ResizedEmbedding  # type: ignore[assignment]
        self.register_parameter("weight", torch.nn.Parameter(values, requires_grad=False))


class ResizedEmbedding(torch.nn.Embedding):
    """What a packed embedding becomes when it is resized: an ordinary layer."""

    embed_scale: float | None

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return _scaled(super().forward(input), self.embed_scale)


def _scaled(rows: torch.Tensor, scale: float | None) -> torch.Tensor:
    return rows if scale is None else rows * rows.new_tensor(scale)
