"""Packs any `QuantizedWeight` in the layout of csrc/cpu/layout.h."""

from collections.abc import Sequence

import torch

from vllm_plugin_lowbit.kernels import fitting
from vllm_plugin_lowbit.kernels.cpu import layout as constants
from vllm_plugin_lowbit.kernels.cpu.layout import Layout
from vllm_plugin_lowbit.kernels.cpu.library import native
from vllm_plugin_lowbit.kernels.cpu.memory import allocate
from vllm_plugin_lowbit.weight import QuantizedWeight


def pack(weight: QuantizedWeight, device: torch.device) -> tuple[torch.Tensor, Layout]:
    data, layout, *sources = pack_arguments(weight)
    torch.ops.lowbit.pack(data, layout, *sources)
    return data, layout


def pack_arguments(weight: QuantizedWeight) -> tuple:
    columns = fitting.place_columns(weight, constants.CHUNK_COLUMNS)
    values = fitting.describe_values(weight)
    rows = torch.arange(weight.out_features)
    scales, minimums, outer, row_scales = fitting.two_levels(
        weight, rows, columns, constants.SLAB_COLUMNS
    ) or fitting.one_level(weight, rows, columns, constants.SCALE_TYPES)
    zeros = fitting.zero_points(weight, rows, columns)
    code = constants.FLOAT_CODES.get(values.codes.dtype, constants.INTEGER_CODE)
    layout = Layout(
        rows=weight.out_features,
        inputs=weight.in_features,
        columns=len(columns.codes),
        code=code if values.table is None else constants.TABLE_CODES[values.table.dtype],
        value_bits=values.bits,
        step=columns.step,
        scale_type=_type_of(scales),
        has_zeros=int(zeros is not None),
        zero=values.zero,
        has_column_map=int(columns.inputs is not None),
        minimum_type=constants.HIGH_NIBBLE
        if minimums is None and weight.minimums
        else _type_of(minimums),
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
    )


def _type_of(grid: torch.Tensor | None) -> int:
    types = constants.SCALE_TYPES | constants.INNER_TYPES
    return constants.NO_SCALES if grid is None else types[grid.dtype]


def can_append(first: tuple[torch.Tensor, Layout], second: tuple[torch.Tensor, Layout]) -> bool:
    (first_data, layout), (second_data, second_layout) = first, second
    header = native.header_bytes(layout)
    return (
        layout.rows % constants.PANEL_ROWS == 0
        and layout == second_layout._replace(rows=layout.rows)
        and torch.equal(first_data[:header], second_data[:header])
    )


def append(parts: Sequence[tuple[torch.Tensor, Layout]]) -> tuple[torch.Tensor, Layout]:
    """Joins the rows of parts that `can_append` accepts one after another."""
    (first, layout), *rest = parts
    header = native.header_bytes(layout)
    layout = layout._replace(rows=sum(part_layout.rows for _, part_layout in parts))
    pieces = [first, *(data[header:] for data, _ in rest)]
    return torch.cat(pieces, out=allocate(native.packed_bytes(layout))), layout
