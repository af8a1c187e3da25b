"""Puts the KV cache on huge pages. Only our CPU runner installs it.

vLLM makes the cache with `torch.zeros`, and takes only a context to do so in. An allocator that a
platform could choose would let this go.
"""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from vllm_plugin_lowbit.kernels.cpu.memory import allocate


class HugePageZeros(TorchFunctionMode):
    """Makes vLLM's zeroed buffers of huge pages, which cost nothing until they are used."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_buffer = func is torch.zeros and kwargs.get("dtype") == torch.int8 and len(args) == 1
        if is_buffer and isinstance(args[0], int) and args[0] > 0:
            return allocate(args[0]).view(torch.int8)
        return func(*args, **kwargs)
