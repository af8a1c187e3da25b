"""An embedding on a packed weight."""

import torch

from vllm_plugin_lowbit import kernels
from vllm_plugin_lowbit.hf.packed_module import PackedMatrix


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
