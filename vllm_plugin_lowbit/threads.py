"""Sharing work on large tensors among the cores, where torch itself may have only one thread."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from vllm_plugin_lowbit.host import usable_cores

MOST_THREADS = 16  # More would wait for the interpreter.

Result = TypeVar("Result")
_cores = functools.cache(usable_cores)


def in_parallel(function: Callable[..., Result], *arguments: Sequence) -> list[Result]:
    """As `map`. No thread outlasts it, since the process may fork later."""
    threads = min(len(arguments[0]), _cores(), MOST_THREADS)
    if threads <= 1:
        return list(map(function, *arguments))
    is_inference = torch.is_inference_mode_enabled()

    def call(*own: Any) -> Result:
        with torch.inference_mode(is_inference), torch.no_grad():  # A mode does not cross threads.
            return function(*own)

    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(call, *arguments))
