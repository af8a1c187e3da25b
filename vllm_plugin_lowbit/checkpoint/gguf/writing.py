"""Writes a GGUF file one tensor at a time."""

import contextlib
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import gguf
import numpy as np
import torch
from tqdm.auto import tqdm

from vllm_plugin_lowbit.checkpoint.gguf.container import Container
from vllm_plugin_lowbit.checkpoint.gguf.tensor_types import shape_in_bytes


class NewTensor(NamedTuple):
    name: str
    ggml_type: Any  # A `TensorType`, which gguf writes as a number.
    shape: tuple[int, ...]
    make: Callable[[], np.ndarray]  # Its bytes. It is called when their turn has come.

    @classmethod
    def of(cls, name: str, values: torch.Tensor) -> Self:
        return cls(name, gguf.GGMLQuantizationType.F32, values.shape, values.contiguous().numpy)


class _AsStored(bytes):
    """A value's type and content."""


class CopyingWriter(gguf.GGUFWriter):
    """It starts with another file's keys, byte for byte: a token need not be valid UTF-8."""

    def __init__(self, path: Path, source: Container) -> None:
        super().__init__(path, source.architecture)
        self.data_alignment = source.metadata.get(gguf.Keys.General.ALIGNMENT, self.data_alignment)
        for key, stored in source.stored_values().items():
            if not key.startswith("split."):
                self.kv_data[0][key] = gguf.GGUFValue(_AsStored(stored), gguf.GGUFValueType.STRING)

    def _pack_val(self, value: Any, *args: Any, **kwargs: Any) -> bytes:  # type: ignore[override]
        return value if isinstance(value, _AsStored) else super()._pack_val(value, *args, **kwargs)


def write_gguf(writer: gguf.GGUFWriter, tensors: Sequence[NewTensor]) -> None:
    for name, kind, shape, _ in tensors:
        stored = shape_in_bytes(shape, kind)
        # For any dtype but uint8, gguf takes the shape as it is, and need not know the type.
        writer.add_tensor_info(name, shape, np.dtype(np.int8), math.prod(stored), kind)
    with contextlib.closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        assert writer.fout
        file = writer.fout[0]
        writer.write_padding(file, file.tell())
        # gguf would write with numpy's `tofile`, which loses an error in its last few kilobytes.
        for tensor in tqdm(tensors, "Writing", unit=" tensors", delay=1):
            writer.write_padding(file, file.write(np.ascontiguousarray(tensor.make()).data))
