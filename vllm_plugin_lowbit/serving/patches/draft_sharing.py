"""Lets a draft keep its own head and embedding, unless they really are the target's.

vLLM compares the two layers' `weight`, which in ours are both empty, and so equal. This can go when
it asks the layers' methods.
"""

from collections.abc import Callable
from typing import Any

import torch
from vllm.v1.worker.gpu.spec_decode.dflash import utils as dflash
from vllm.v1.worker.gpu.spec_decode.eagle import utils as eagle

from vllm_plugin_lowbit.serving.layers.embedding import LowbitEmbeddingMethod, hold_the_same
from vllm_plugin_lowbit.serving.patching import patch


def _should_share(
    stock: Callable, eagle: torch.nn.Module, flag: str, draft: Any, target: Any
) -> bool:
    methods = [getattr(layer, "quant_method", None) for layer in (draft, target)]
    if getattr(eagle, flag, False) and any(isinstance(m, LowbitEmbeddingMethod) for m in methods):
        return hold_the_same(*methods)
    return stock(eagle, flag, draft, target)


EAGLE, DFLASH = (patch(module)(_should_share) for module in (eagle, dflash))
