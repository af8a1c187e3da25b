"""Latent attention's `kv_b_proj` on a CPU, packed as two matrices for each head."""

from typing import Any

import torch
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.attention.attention import set_default_quant_scales
from vllm.model_executor.layers.linear import LinearMethodBase

from vllm_plugin_lowbit.formats.gguf.format import TURNED_KEYS
from vllm_plugin_lowbit.kernels.latent import LatentHeads
from vllm_plugin_lowbit.serving.layers.base import PackedMethod
from vllm_plugin_lowbit.serving.loading.cuts import KEYS, VALUES, HeadCut
from vllm_plugin_lowbit.serving.loading.matrix_loader import LoadSettings, MatrixLoader


class LatentHeadsMethod(PackedMethod, LinearMethodBase):
    heads: LatentHeads

    def __init__(self, settings: LoadSettings, key_size: int, value_size: int) -> None:
        self.settings, self._sizes = settings, (key_size, value_size)

    def create_weights(self, layer: Any, *sizes: object, **attributes: object) -> None:
        self.cut = HeadCut(layer, *self._sizes)
        self.loader = MatrixLoader(self.settings, self.cut, layer.params_dtype)
        self.add_placeholders(layer, self._receive)

    def _receive(self, suffix: str, placeholder: torch.Tensor, tensor: torch.Tensor) -> None:
        if suffix in TURNED_KEYS:  # They come first, and the usual tensors then hold the values.
            self.cut.is_in_halves = True
            rows = tensor.flatten(0, 1) if tensor.dim() > 1 else tensor
            self.loader.receive(self.cut.parts_of(KEYS), TURNED_KEYS[suffix], rows)
        else:
            parts = self.cut.parts_of(VALUES) if self.cut.is_in_halves else self.cut.parts
            self.loader.receive(parts, suffix, tensor)

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        if self.settings.is_dummy:
            self.loader.make_up(self.cut.parts)
        self.loader.finish()
        if stacks := self.loader.take_stacked([self.cut.parts_of(KEYS), self.cut.parts_of(VALUES)]):
            self.stacks = stacks
            self.heads = LatentHeads(self.stacks[0], self.stacks[1], self.cut.keys_are_turned)
        self.commit(self.stacks, self.loader.dtype)

    def apply(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        raise NotImplementedError(f"On a CPU, only attention multiplies by {self.cut.layer}.")


class WholeLayerAttention(MLAAttention):
    """vLLM's layer would unpack `kv_b_proj`, and multiply by it around what its backend does."""

    impl: Any  # Our CPU platform's, which does all of it.

    def forward(
        self, q: torch.Tensor, kv_c_normed: torch.Tensor, k_pe: torch.Tensor, *_: Any, **__: Any
    ) -> torch.Tensor:
        return self.impl.attend(self, q, kv_c_normed, k_pe)

    def process_weights_after_loading(self) -> None:
        if getattr(self, "quant_method", None) is None:
            set_default_quant_scales(self, register_buffer=False)


def attend_in_one_call(layer: MLAAttention) -> None:
    """Models name the layer's class themselves, and some extend it."""
    built = type(layer)
    bases = (WholeLayerAttention,) if built is MLAAttention else (built, WholeLayerAttention)
    layer.__class__ = type(built.__name__, bases, {})
