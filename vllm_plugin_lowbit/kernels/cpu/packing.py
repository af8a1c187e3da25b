"""Packs any `QuantizedWeight` in the layout of csrc/cpu/layout.h."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch

from vllm_plugin_lowbit.kernels import fitting
from vllm_plugin_lowbit.kernels.cpu.library import native
from vllm_plugin_lowbit.kernels.cpu.memory import allocate
from vllm_plugin_lowbit.stored_codes import places_of
from vllm_plugin_lowbit.weight import FLOAT_DTYPES, Codebook, QuantizedWeight

SCALE_DTYPES = (torch.float8_e4m3fn, torch.float8_e8m0fnu, *FLOAT_DTYPES)
CODEBOOKS: dict[
    int, tuple
] = {}  # The arguments of `add_codebook`, for each that a layout may name.


class Layout(NamedTuple):
    rows: int
    inputs: int
    columns: int
    code: int
    value_bits: int
    group_size: int
    scale_type: int
    has_zeros: int
    zero: int
    has_column_map: int
    minimum_type: int
    codebook: int


Packed = tuple[torch.Tensor, Layout]


def parse_layouts(fields: Sequence[int]) -> list[Layout]:
    size = len(Layout._fields)
    return [Layout(*fields[start : start + size]) for start in range(0, len(fields), size)]


class Panels:
    """Packed rows that are not written yet, so that they can go straight to where they stay."""

    def __init__(self, layout: Layout, *sources: object) -> None:
        self.arguments = layout, *sources
        self.nbytes = native.packed_bytes(layout) - native.header_bytes(layout)

    def write(self, target: torch.Tensor) -> None:
        torch.ops.lowbit.pack.default(target, *self.arguments)


class Unwritten(NamedTuple):
    """Stands in for a packed weight's data, until `concatenate` or `append` takes it."""

    header: torch.Tensor
    panels: Panels

    @property
    def device(self) -> torch.device:
        return self.header.device

    @property
    def nbytes(self) -> int:
        return self.header.nbytes + self.panels.nbytes


def pack(weight: QuantizedWeight, device: torch.device) -> Packed:
    data, layout = prepare(weight)
    return concatenate([data]), layout


def prepare(weight: QuantizedWeight) -> Packed:
    columns = fitting.place_columns(weight, native.CHUNK_COLUMNS)
    values = fitting.describe_values(weight)
    rows = torch.arange(weight.out_features)
    scales, minimums, outer, row_scales = fitting.two_levels(
        weight, rows, columns, native.SLAB_COLUMNS
    ) or fitting.one_level(weight, rows, columns, SCALE_DTYPES)
    zeros = fitting.zero_points(weight, rows, columns)
    code = _type_of(values.codes) if values.table is None else f"{_type_of(values.table)} table"
    minimum_type = "high nibble" if minimums is None and weight.minimums else _type_of(minimums)
    scale_type = "odd nibble" if fitting.are_odd_nibbles(weight, scales) else _type_of(scales)
    indices = fitting.placed_indices(weight, columns) if code == "uint8 table" else None
    layout = Layout(
        rows=weight.out_features,
        inputs=weight.in_features,
        columns=len(columns.codes),
        code=native.CODES[code],
        value_bits=values.bits,
        group_size=columns.group_size,
        scale_type=native.SCALE_TYPES[scale_type],
        has_zeros=int(zeros is not None),
        zero=values.zero,
        has_column_map=int(columns.inputs is not None),
        minimum_type=native.SCALE_TYPES[minimum_type],
        codebook=0 if indices is None else _number_of(weight.codebook),
    )
    places = places_of(values.codes)
    panels = Panels(
        layout,
        places.data,
        columns.codes,
        values.unit
        * (torch.ones(len(rows), dtype=torch.float32) if row_scales is None else row_scales),
        *(None if grid is None else grid.view(torch.uint8) for grid in (scales, zeros, minimums)),
        torch.stack(outer) if outer else None,
        indices,
        *places[1:],
    )
    header = torch.zeros(native.header_bytes(layout), dtype=torch.uint8)
    if values.table is not None:
        header[: values.table.nbytes] = values.table.view(torch.uint8)
    if columns.inputs is not None:
        header[-columns.inputs.nbytes :] = columns.inputs.view(torch.uint8)
    return cast(torch.Tensor, Unwritten(header, panels)), layout


def concatenate(pieces: Sequence[Any]) -> torch.Tensor:
    """Of bytes, `Panels` and `Unwritten`, in memory that lasts."""
    flat = [part for piece in pieces for part in (piece if type(piece) is Unwritten else [piece])]
    sizes = [part.nbytes for part in flat]
    whole = allocate(sum(sizes))
    native.touch_pages(whole.numpy())
    for target, part in zip(whole.split(sizes), flat, strict=True):
        if isinstance(part, Panels):
            part.write(target)
        else:
            target.copy_(part)
    return whole


def entry_words(book: Codebook) -> torch.Tensor:
    """Each entry as a row has its columns in a line of 4-bit codes."""
    columns = torch.arange(book.width)
    return (book.entries << columns % 4 * 8 + columns // 4 * 4).sum(1)


@functools.cache
def _number_of(book: Codebook) -> int:
    add_codebook(book.number, entry_words(book).tolist(), book.width == 4, book.has_signs)
    return book.number


def add_codebook(number: int, *content: Any) -> None:
    native.add_codebook(number, *content)
    CODEBOOKS[number] = number, *content


def _type_of(tensor: torch.Tensor | None) -> str:
    return "none" if tensor is None else str(tensor.dtype).removeprefix("torch.")


def _header_and_panels(packed: Packed) -> Sequence[Any]:
    data: Any = packed[0]
    return data if type(data) is Unwritten else data.tensor_split([native.header_bytes(packed[1])])


def can_append(first: Packed, second: Packed) -> bool:
    layout = first[1]
    return (
        layout.rows % native.PANEL_ROWS == 0
        and layout == second[1]._replace(rows=layout.rows)
        and torch.equal(_header_and_panels(first)[0], _header_and_panels(second)[0])
    )


def append(parts: Sequence[Packed]) -> Packed:
    """Joins the rows of parts that `can_append` accepts one after another."""
    headers, panels = zip(*map(_header_and_panels, parts), strict=True)
    rows = sum(layout.rows for _, layout in parts)
    return concatenate([headers[0], *panels]), parts[0][1]._replace(rows=rows)


def halves(whole: Packed) -> list[Packed]:
    """Undoes `append` of two parts with as many rows each."""
    (header, panels), layout = _header_and_panels(whole), whole[1]
    half = layout._replace(rows=layout.rows // 2)
    return [(concatenate([header, rows]), half) for rows in panels.chunk(2)]
