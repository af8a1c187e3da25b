"""Packs any `QuantizedWeight` for a GPU. Scales are arranged on the host, and codes on the GPU."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from vllm_plugin_lowbit.kernels import fitting
from vllm_plugin_lowbit.kernels.gpu import codebooks
from vllm_plugin_lowbit.kernels.gpu import layout as layouts
from vllm_plugin_lowbit.kernels.gpu.device import gpu_of
from vllm_plugin_lowbit.kernels.gpu.layout import (
    FLOAT_TYPES,
    FP8_BLOCK,
    PLANES,
    Layout,
    Packed,
    view,
    write_plane,
)
from vllm_plugin_lowbit.kernels.gpu.self_check import repack_works
from vllm_plugin_lowbit.weight import FLOAT_DTYPES, SIGN, Grid, QuantizedWeight, ceil_div, unpacked

Sections = dict[str, torch.Tensor | None]

LARGEST_INT4_ZERO = 128  # The W4A16 kernel adds it to 128 in bf16.


def allocate(size: int, device: torch.device) -> torch.Tensor:
    return torch.zeros(size, dtype=torch.uint8, device=device)


def concatenate(pieces: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.cat(list(pieces))


def pack(weight: QuantizedWeight, device: torch.device) -> Packed:
    """The one place that prepares codes and scales, for CUTLASS and for every other kernel."""
    gpu, weight = gpu_of(device), unpacked(weight)
    values = fitting.describe_values(weight)
    block = _fp8_block_scales(weight, values)
    sizes = (FP8_BLOCK,) if block else _group_sizes_for(weight)
    columns = fitting.place_columns(weight, layouts.COLUMN_MULTIPLE, sizes)
    sections: Sections = {"column_map": columns.inputs, "table": values.table}
    if block:
        sections["scales"] = block.values.float().T
    else:
        sections |= _grids(weight, values, columns)
    if weight.input_scale is not None and not block:
        sections["input_scale"] = torch.tensor([weight.input_scale], dtype=torch.float32)
    given = {name: section for name, section in sections.items() if section is not None}
    types = {
        name: FLOAT_TYPES.index(given[name].dtype)
        for name in {"table", "scales", "minimums"} & {*given}
    }
    low_bits, high_bits = _planes_for(weight)
    indices, book, vectors = fitting.placed_indices(weight, columns), weight.codebook, {}
    if book and indices is not None:
        high_bits = int(book.has_signs)
        vectors = {
            "codebook": book.number,
            "index_bits": book.index_bits,
            "run_columns": book.width,
        }
    if fitting.are_odd_nibbles(weight, given.get("scales")):
        halved, types["scales"] = given["scales"].view(torch.uint8) >> 1, layouts.INNER_ODD
        given["scales"] = halved[:, ::2] | halved[:, 1::2] << 4
    layout = Layout(
        rows=weight.out_features,
        inputs=weight.in_features,
        first_row=block.row_start if block else 0,
        columns=len(columns.codes),
        group_size=columns.group_size,
        block_rows=FP8_BLOCK if block else 1,
        code_type=0 if weight.bits else FLOAT_TYPES.index(values.codes.dtype),
        low_bits=low_bits,
        high_bits=high_bits,
        table_type=types.get("table", 0),
        zero=values.zero,
        has_zeros=int("zeros" in given),
        scale_type=types.get("scales", 0),
        has_row_scales=int("row_scales" in given),
        minimum_type=types.get("minimums", 0),
        has_column_map=int("column_map" in given),
        has_input_scale=int("input_scale" in given),
        **vectors,
    )
    data = allocate(layouts.offsets_of(layout).end, device)
    for name, section in given.items():
        view(data, layout, name).copy_(section)
    if book and indices is not None:
        codebooks.add(book, data.device)
        _write_vectors(data, layout, indices.to(device), values.codes, columns.codes)
    elif not weight.bits:
        _write_floats(data, layout, values.codes, columns.codes)
    else:
        may_use_cuda = gpu.has_library and layout.is_int4 and repack_works(data.device)
        _write_integers(
            data, layout, values.codes.to(device), columns.codes.to(device), may_use_cuda
        )
    return data, layout


def _fp8_block_scales(weight: QuantizedWeight, values: fitting.Values) -> Grid | None:
    blocks = [(grid.rows, grid.columns) for grid in weight.scales]
    fits = values.codes.dtype == torch.float8_e4m3fn and blocks == [(FP8_BLOCK, FP8_BLOCK)]
    is_static_tensor = weight.input_scale is not None and weight.codes.shape == (FP8_BLOCK,) * 2
    return weight.scales[0] if fits and not is_static_tensor else None


def _group_sizes_for(weight: QuantizedWeight) -> Sequence[int]:
    """Groups of 32 and up are never cut to 16, which only Triton reads."""
    return fitting.SIZES if any(grid.columns < 32 for grid in weight.grids) else fitting.SIZES[:-1]


def _planes_for(weight: QuantizedWeight) -> tuple[int, int]:
    if not weight.bits:
        return 0, 0
    largest_zero = weight.zero.values.max() if isinstance(weight.zero, Grid) else weight.zero
    return PLANES[weight.bits if 0 <= largest_zero <= LARGEST_INT4_ZERO else 8]


def _grids(weight: QuantizedWeight, values: fitting.Values, columns: fitting.Columns) -> Sections:
    padded_rows = ceil_div(weight.out_features, layouts.PANEL_ROWS) * layouts.PANEL_ROWS
    rows = torch.arange(padded_rows).clamp(max=weight.out_features - 1)
    is_integer = weight.bits is not None and values.table is None
    if is_integer and not weight.scales:  # The W4A16 kernel always reads scales, and no others.
        weight = replace(
            weight, scales=(Grid(torch.ones(1, 1, dtype=torch.float16), *weight.codes.shape),)
        )
    dtypes = FLOAT_DTYPES if is_integer else FLOAT_TYPES[: layouts.INNER]
    scales, minimums, outer, row_scales = fitting.two_levels(
        weight, rows, columns, layouts.COLUMN_MULTIPLE
    ) or fitting.one_level(weight, rows, columns, dtypes, by_row=not is_integer)
    is_row_scaled_fp8 = values.codes.dtype == torch.float8_e4m3fn and scales is None
    if row_scales is None and (values.unit != 1 or is_row_scaled_fp8):
        row_scales = torch.ones(padded_rows, dtype=torch.float32)
    grids = {
        "scales": scales,
        "minimums": minimums,
        "zeros": fitting.zero_points(weight, rows, columns),
        "row_scales": None if row_scales is None else row_scales * values.unit,
        **dict(zip(("outer_scales", "outer_minimums"), outer, strict=False)),
    }
    return {name: grid.t() for name, grid in grids.items() if grid is not None}


def _write_floats(
    data: torch.Tensor, layout: Layout, codes: torch.Tensor, sources: torch.Tensor
) -> None:
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[codes.itemsize]
    target = view(data, layout, "codes", bits)[layout.first_row :][: layout.rows]
    places = (sources != fitting.PADDING).nonzero()[:, 0]
    if places[-1] == len(places) - 1:
        target[:, : len(places)].copy_(codes.view(bits))
    else:
        target.index_copy_(1, places.to(data.device), codes.view(bits).to(data.device))


def _write_vectors(
    data: torch.Tensor,
    layout: Layout,
    indices: torch.Tensor,
    codes: torch.Tensor,
    sources: torch.Tensor,
) -> None:
    view(data, layout, "codes")[: layout.rows] = layouts.index_bytes(indices, layout.index_bits)
    if layout.high_bits:
        signs = codes.to(data.device) // SIGN
        write_plane(view(data, layout, "high_codes"), signs, sources.to(data.device), 1)


def _write_integers(
    data: torch.Tensor, layout: Layout, codes: torch.Tensor, sources: torch.Tensor, use_cuda: bool
) -> None:
    if use_cuda:
        torch.ops.lowbit.cuda_repack_int4(view(data, layout, "codes"), codes, sources)
        return
    write_plane(view(data, layout, "codes"), codes, sources, layout.low_bits)
    if layout.high_bits:
        high = codes >> layout.low_bits
        write_plane(view(data, layout, "high_codes"), high, sources, layout.high_bits)


def can_append(first: Packed, second: Packed) -> bool:
    (first_data, layout), (second_data, other) = first, second
    header = layouts.offsets_of(layout).codes
    return (
        (layout.first_row + layout.rows) % max(layouts.PANEL_ROWS, layout.block_rows) == 0
        and layout._replace(rows=other.rows, first_row=0) == other
        and torch.equal(first_data[:header], second_data[:header])
    )


def append(parts: Sequence[Packed]) -> Packed:
    """Joins the rows of parts that `can_append` accepts one after another."""
    (first, layout), *_ = parts
    layout = layout._replace(rows=sum(part.rows for _, part in parts))
    data = allocate(layouts.offsets_of(layout).end, first.device)
    for name, section in layouts.sections_of(layout).items():
        pieces = [view(*part, name, torch.uint8) for part in parts]
        joined = pieces[0] if section.row_axis is None else torch.cat(pieces, section.row_axis)
        view(data, layout, name, torch.uint8).copy_(joined)
    return data, layout
