"""How large a folder's tensors are, as they are stored and once they are loaded."""

import math
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import PreTrainedConfig

from vllm_plugin_lowbit.checkpoint.tensor_names import HEAD, unneeded_tensors
from vllm_plugin_lowbit.checkpoint.weight_files import read_tensors
from vllm_plugin_lowbit.formats import Format
from vllm_plugin_lowbit.formats.rounding import SCHEMES, is_in_tower
from vllm_plugin_lowbit.options import Weights

VOCABULARY_ENTRY_BYTES = 2500  # Measured: what a server holds in the copies of its tokenizer.


class StoredSize(NamedTuple):
    shape: tuple[int, ...]
    bytes: int
    is_fp32: bool


Sizes = dict[str, StoredSize]  # By the tensor's name.


def sizes_in(file: Path) -> Sizes:
    return {
        name: StoredSize(tuple(each.shape), each.nbytes, each.dtype == torch.float32)
        for name, each in read_tensors(file, "meta").items()
    }


def held_bytes(
    sizes: Sizes,
    config: PreTrainedConfig,
    format_: Format,
    asked: Weights,
    dtype: torch.dtype,
    head: Weights = "keep",
) -> int:
    """It errs on the low side: a head may be tied, and a tower may be switched off."""
    unneeded = unneeded_tensors(config)
    rounds_embedding = head != "keep" and getattr(config, "tie_word_embeddings", False)

    def held(name: str, size: StoredSize) -> int:
        rounding = format_.rounding_of(name.removesuffix(".weight"), asked)
        kept = _tensor_bytes(name, size, rounding, dtype)
        return min(kept, math.prod(size.shape)) if rounds_embedding and "embed" in name else kept

    return sum(
        held(name, size)
        for name, size in sizes.items()
        if not (unneeded.search(name) or HEAD.search(name) or is_in_tower(name))
    )


def _tensor_bytes(name: str, size: StoredSize, rounding: Weights, dtype: torch.dtype) -> int:
    count = math.prod(size.shape)
    is_linear = len(size.shape) > 1 and "embed" not in name
    if is_linear and rounding != "keep":
        return count * (SCHEMES[rounding][0] or 8) // 8
    return count * dtype.itemsize if size.is_fp32 else size.bytes
