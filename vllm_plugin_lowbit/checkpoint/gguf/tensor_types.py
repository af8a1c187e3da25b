"""ggml's types of tensor, with those that the `gguf` package's latest release does not have."""

import enum
from collections.abc import Sequence

import gguf


class NewerType(enum.IntEnum):
    Q2_0 = 42


TensorType = gguf.GGMLQuantizationType | NewerType

# The columns and the bytes of a block.
_BLOCK_SIZES: dict[TensorType, tuple[int, int]] = {NewerType.Q2_0: (64, 18)}
_BLOCK_SIZES.update(gguf.GGML_QUANT_SIZES.items())
BY_NUMBER = {kind.value: kind for kind in _BLOCK_SIZES}


def shape_in_bytes(shape: Sequence[int], kind: TensorType) -> tuple[int, ...]:
    columns, size = _BLOCK_SIZES[kind]
    if shape[-1] % columns:
        raise ValueError(f"a row of {shape[-1]} is no whole number of {kind.name}'s blocks")
    return (*shape[:-1], shape[-1] // columns * size)
