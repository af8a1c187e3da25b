"""Packs any `QuantizedWeight` in the layout of csrc/cpu/layout.h."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from vllm_plugin_lowbit.kernels import fitting
from vllm_plugin_lowbit.kernels.cpu.library import native
from vllm_plugin_lowbit.kernels.cpu.memory import allocate
from vllm_plugin_lowbit.weight import FLOAT_DTYPES, Codebook, QuantizedWeight

SCALE_DTYPES = (torch.float8_e4m3fn, torch.float8_e8m0fnu, *FLOAT_DTYPES)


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


def pack(weight: QuantizedWeight, device: torch.device) -> Packed:
    data, layout, *sources = pack_arguments(weight)
    torch.ops.lowbit.pack(data, layout, *sources)
    return data, layout


def pack_arguments(weight: QuantizedWeight) -> tuple:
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
    return (
        allocate(native.packed_bytes(layout)),
        layout,
        values.codes,
        columns.codes,
        columns.inputs,
        None if values.table is None else values.table.view(torch.uint8),
        values.unit
        * (torch.ones(len(rows), dtype=torch.float32) if row_scales is None else row_scales),
        *(
            None if grid is None else grid.contiguous().view(torch.uint8)
            for grid in (scales, zeros, minimums)
        ),
        torch.stack(outer) if outer else None,
        indices,
    )


def entry_words(book: Codebook) -> torch.Tensor:
    """Each entry as a row has its columns in a line of 4-bit codes."""
    columns = torch.arange(book.width)
    return (book.entries << columns % 4 * 8 + columns // 4 * 4).sum(1)


@functools.cache
def _number_of(book: Codebook) -> int:
    native.add_codebook(book.number, entry_words(book).tolist(), book.width == 4, book.has_signs)
    return book.number


def _type_of(tensor: torch.Tensor | None) -> str:
    return "none" if tensor is None else str(tensor.dtype).removeprefix("torch.")


def can_append(first: Packed, second: Packed) -> bool:
    (first_data, layout), (second_data, second_layout) = first, second
    header = native.header_bytes(layout)
    return (
        layout.rows % native.PANEL_ROWS == 0
        and layout == second_layout._replace(rows=layout.rows)
        and torch.equal(first_data[:header], second_data[:header])
    )


def append(parts: Sequence[Packed]) -> Packed:
    """Joins the rows of parts that `can_append` accepts one after another."""
    (first, layout), *rest = parts
    header = native.header_bytes(layout)
    layout = layout._replace(rows=sum(part_layout.rows for _, part_layout in parts))
    pieces = [first, *(data[header:] for data, _ in rest)]
    return torch.cat(pieces, out=allocate(native.packed_bytes(layout))), layout


def halves(whole: Packed) -> list[Packed]:
    """Undoes `append` of two parts with as many rows each."""
    data, layout = whole
    header, half = native.header_bytes(layout), layout._replace(rows=layout.rows // 2)
    size = native.packed_bytes(half)
    return [
        (torch.cat([data[:header], rows], out=allocate(size)), half)
        for rows in data[header:].chunk(2)
    ]
