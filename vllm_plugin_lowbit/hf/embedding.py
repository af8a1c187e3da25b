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
        return rows if self.embed_scale is None else rows * rows.new_tensor(self.embed_scale)
