"""On our CPU platform, runs a whole layer of latent attention in our backend.

vLLM's layer unpacks `kv_b_proj` and multiplies by it in PyTorch, around the part that a backend may
provide. This can go when a backend can take those two products too.
"""

from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.attention.attention import set_default_quant_scales

from vllm_plugin_lowbit.serving.patching import patch


def _is_ours(layer: MLAAttention) -> bool:
    return hasattr(layer.impl, "attend")


@patch(MLAAttention, _is_ours)
def forward(
    stock: Callable,
    self: Any,
    q: torch.Tensor,
    kv_c_normed: torch.Tensor,
    k_pe: torch.Tensor,
    *_: Any,
    **__: Any,
) -> torch.Tensor:
    return self.impl.attend(self, q, kv_c_normed, k_pe)


@patch(MLAAttention, _is_ours)
def process_weights_after_loading(stock: Callable, self: Any) -> None:
    if getattr(self, "quant_method", None) is None:
        set_default_quant_scales(self, register_buffer=False)
