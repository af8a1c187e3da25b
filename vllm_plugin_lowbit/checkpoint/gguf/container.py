"""Opening a GGUF file, or all the parts of a split one."""

import itertools
import math
import re
import struct
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import gguf
import numpy as np
import torch
from pydantic import AliasChoices, BaseModel, PrivateAttr, ValidationError

from vllm_plugin_lowbit.checkpoint.gguf.tensor_types import BY_NUMBER, TensorType, shape_in_bytes
from vllm_plugin_lowbit.checkpoint.weight_files import check_not_a_pointer
from vllm_plugin_lowbit.formats.gguf.blocks import FLOAT_TYPES, TYPES, read_blocks
from vllm_plugin_lowbit.formats.stored import CheckpointError

PART_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf")
LENGTH = struct.Struct("<Q")
ARRAY_HEADER = 12  # The type of its items, and their number.
# Far above any real file's, and low enough that a damaged count fails quickly.
LONGEST_STRING, LONGEST_ARRAY, MOST_DIMENSIONS = 1 << 24, 1 << 22, 4
ValueType = gguf.GGUFValueType
DAMAGED_OR_NEW = "It is damaged, or uses something that lowbit does not support."


class _UnknownTypeError(Exception):
    pass


class _Reader(gguf.GGUFReader):
    """The stock reader takes seconds over a vocabulary, and reads past a file's end for ever."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if self.byte_order == "S":
            raise ValueError("it is big-endian")
        if not 0 <= int(count) * np.dtype(dtype).itemsize <= len(self.data) - offset:
            raise ValueError(f"it ends at byte {len(self.data):,}, before all that it lists")
        return np.frombuffer(self.data, dtype, int(count), offset)

    def _get_str(self, offset: int) -> tuple:
        if (length := self._get(offset, np.uint64)[0]) > LONGEST_STRING:
            raise ValueError(f"it lists a string of {length:,} bytes")
        return super()._get_str(offset)

    def _get_tensor_info_field(self, orig_offs: int) -> gguf.ReaderField:
        field = super()._get_tensor_info_field(orig_offs)
        sizes = field.parts[3]
        if not 1 <= len(sizes) <= MOST_DIMENSIONS or not all(0 < size < 1 << 31 for size in sizes):
            raise ValueError(f"{field.name!r:.100} has the shape {sizes[:8].tolist()}")
        if (number := int(field.parts[4][0])) not in BY_NUMBER:
            raise _UnknownTypeError(f"{field.name!r:.100} in the unknown ggml type {number}")
        return field

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        """As bytes. A fork may give a type's number to smaller blocks, which shows as overlap."""
        self.stored: list[tuple[str, StoredTensor]] = []
        starts = sorted(int(field.parts[5][0]) for field in fields)
        next_starts = dict(itertools.pairwise(starts))
        for field in fields:
            *_, sizes, number, offset = field.parts
            kind, shape, start = BY_NUMBER[number[0]], tuple(sizes[::-1].tolist()), int(offset[0])
            in_bytes = shape_in_bytes(shape, kind)
            size = math.prod(in_bytes)
            if start + size > next_starts.get(start, math.inf):
                raise _UnknownTypeError(f"{field.name!r:.100} in fewer bytes than {kind.name} has")
            with warnings.catch_warnings(action="ignore"):  # The mapping is read-only.
                data = torch.from_numpy(self._get(int(start_offs) + start, np.uint8, size))
            self.stored.append((field.name, StoredTensor(kind, shape, data.view(in_bytes))))

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple:
        """An array is one part: its numbers, or the bytes of all its strings."""
        if raw_type != ValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        item = ValueType(self._get(orig_offs, np.uint32)[0])
        count, start = int(self._get(orig_offs + 4, np.uint64)[0]), orig_offs + ARRAY_HEADER
        if count > LONGEST_ARRAY or item == ValueType.ARRAY:
            raise ValueError(f"it lists an array of {count:,} of type {item.name}")
        if item == ValueType.STRING:
            end, data = start, self.data.data
            for _ in range(count):
                end += LENGTH.size + LENGTH.unpack_from(data, end)[0]
            part = self._get(start, np.uint8, end - start)
        else:
            part = self._get(start, self.gguf_scalar_to_np[item], count)
        return ARRAY_HEADER + part.nbytes, [part], [0], [ValueType.ARRAY, item]


def _value_of(field: gguf.ReaderField) -> Any:
    data = field.parts[-1]
    if field.types == [ValueType.STRING]:
        return data.tobytes().decode(errors="replace")
    if field.types != [ValueType.ARRAY, ValueType.STRING]:
        return data.tolist() if field.types[0] == ValueType.ARRAY else data.item()
    strings, end, raw = [], 0, data.tobytes()
    while end < len(raw):
        start = end + LENGTH.size
        end = start + LENGTH.unpack_from(raw, end)[0]
        strings.append(raw[start:end].decode(errors="replace"))
    return strings


class StoredTensor(NamedTuple):
    ggml_type: TensorType
    shape: tuple[int, ...]  # Slowest first, as in torch.
    data: torch.Tensor  # uint8, with the bytes of a row last. It is the file's own memory.
    factors: torch.Tensor | None = None  # NVFP4's second level: one for each matrix of a stack.

    def dequantize(self) -> torch.Tensor:
        if dtype := FLOAT_TYPES.get(self.ggml_type.name):
            values = self.data.view(dtype).to(torch.float32, copy=True)
        else:
            values = read_blocks(
                self.data.reshape(-1, self.data.shape[-1]), self.ggml_type
            ).dequantize()
        values = values.view(self.shape)
        return values if self.factors is None else values * self.factors[..., None, None]


class Container:
    def __init__(self, path: Path) -> None:
        self.files = parts_of(path)
        self.path = self.files[0]
        readers = list(map(_open, self.files))
        self.metadata = {name: _value_of(field) for name, field in readers[0].fields.items()}
        self._reader = readers[0]
        self.architecture = str(self.metadata.get("general.architecture"))
        self.tensors: dict[str, StoredTensor] = {}
        for number, (file, reader) in enumerate(zip(self.files, readers, strict=True)):
            self._check_part(file, reader, number)
            for name, tensor in reader.stored:
                self._add(file, name, tensor)
        self.as_stored = dict(self.tensors)  # A model renames and splits those in `tensors`.
        listed = self.metadata.get("split.tensors.count", len(self.tensors))
        if listed != len(self.tensors):
            raise self.error(f"lists {listed} tensors, but its parts hold {len(self.tensors)}")

    def error(self, problem: str, fix: str = DAMAGED_OR_NEW) -> CheckpointError:
        return CheckpointError(f"{self.path} {problem}. {fix}")

    def under(self, prefix: str) -> dict[str, Any]:
        """The keys that begin with `prefix`, without it."""
        keys = (key for key in self.metadata if key.startswith(prefix))
        return {key.removeprefix(prefix): self.metadata[key] for key in keys}

    def stored_values(self) -> dict[str, bytes]:
        """For each key, the bytes of its value's type and of the value."""
        stored = {}
        for key, field in self._reader.fields.items():
            if not key.startswith("GGUF."):  # The reader's own, for the header.
                sizes = [part.nbytes for part in field.parts]  # The first two are the key's.
                header = ARRAY_HEADER if field.types[0] == ValueType.ARRAY else 0
                start, stop = field.offset + sum(sizes[:2]), field.offset + sum(sizes) + header
                stored[key] = self._reader.data[start:stop].tobytes()
        return stored

    def _check_part(self, file: Path, reader: _Reader, number: int) -> None:
        found, count = (
            _value_of(reader.fields[key]) if key in reader.fields else 0
            for key in ("split.no", "split.count")
        )
        if not isinstance(found, int) or (found, count or 1) != (number, len(self.files)):
            raise CheckpointError(
                f"{file} says that it is part {found} (counting from 0) of {count}, but its name "
                "does not. The parts of a split file must keep names like NAME-00001-of-00003.gguf."
            )

    def _add(self, file: Path, name: str, tensor: StoredTensor) -> None:
        if name in self.tensors:
            raise self.error(f"holds {name!r} twice")
        if tensor.ggml_type.name not in TYPES:
            raise CheckpointError(
                f"{name!r} in {file} has the type {tensor.ggml_type.name}, which lowbit "
                "cannot decode. Use another quantization of this model."
            )
        self.tensors[name] = tensor


def parts_of(path: Path) -> list[Path]:
    match = PART_NAME.fullmatch(path.name)
    if not match or not int(match["count"]):
        return [path]
    numbers = range(1, int(match["count"]) + 1)
    parts = [path.with_name(f"{match['stem']}-{n:05}-of-{match['count']}.gguf") for n in numbers]
    if missing := [part.name for part in parts if not part.exists()]:
        raise CheckpointError(
            f"{path} is one of {len(parts)} parts, but {', '.join(missing[:5])} is not beside it. "
            "Download every part into one folder."
        )
    return parts


def _open(file: Path) -> _Reader:
    check_not_a_pointer(file)
    try:
        with np.errstate(over="raise"):
            return _Reader(file)
    except _UnknownTypeError as error:
        raise CheckpointError(
            f"{file} stores {error}. That type is newer than lowbit, retired, or from a "
            "fork of llama.cpp. Use another quantization of this model, such as Q4_K_M."
        ) from None
    except (ArithmeticError, LookupError, ValueError, struct.error) as error:
        raise CheckpointError(
            f"{file} is truncated, damaged or not a GGUF file that lowbit reads ({error!s:.300}). "
            "Download it again."
        ) from None


class Keys(BaseModel):
    """A group of keys that knows which have been read. An alias is a key, less their prefix."""

    _fields_read: set[str] = PrivateAttr(default_factory=set)

    @classmethod
    def parse(cls, file: Container, prefix: str, assumed: Mapping[str, object] = {}) -> Self:
        try:
            return cls.model_validate({**assumed, **file.under(prefix)})
        except ValidationError as error:
            first = error.errors()[0]
            key = f"{prefix}{first['loc'][0]}"
            if first["type"] == "missing":
                raise file.error(f"has no {key}") from None
            raise file.error(f"has {key} = {first['input']!r:.100}: {first['msg']}") from None

    @classmethod
    def keys_of(cls, *fields: str) -> set[str]:
        """Every spelling of these fields' keys."""
        aliases = [cls.model_fields[field].validation_alias or field for field in fields]
        return {
            str(key)
            for alias in aliases
            for key in (alias.choices if isinstance(alias, AliasChoices) else [alias])
        }

    def keys_read(self) -> set[str]:
        """Parsing a key does not count: only one whose value was asked for can have an effect."""
        return self.keys_of(*self._fields_read)

    def __getattribute__(self, name: str) -> Any:
        if name in type(self).__pydantic_fields__:
            self._fields_read.add(name)
        return super().__getattribute__(name)
