"""A tile of any packed weight as fp32. Every choice is made when the kernel is compiled."""

import triton
import triton.language as tl

from vllm_plugin_lowbit.kernels.gpu import layout as layouts

PANEL_ROWS = tl.constexpr(layouts.PANEL_ROWS)
E4M3, E5M2, E8M0 = map(tl.constexpr, (layouts.E4M3, layouts.E5M2, layouts.E8M0))
F16, BF16, F32 = map(tl.constexpr, (layouts.F16, layouts.BF16, layouts.F32))
INNER, INNER_PAIR = map(tl.constexpr, (layouts.INNER, layouts.INNER_PAIR))
INNER_ODD = tl.constexpr(layouts.INNER_ODD)
OUTER_COLUMNS = tl.constexpr(layouts.COLUMN_MULTIPLE)
# 2**23, whose last bit is worth 1. Setting its low bits is far cheaper than converting an integer.
CARRIER_BITS = tl.constexpr(0x4B000000)


@triton.jit
def load_as(
    section: tl.tensor, dtype: tl.constexpr, index: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    return tl.load(section.to(tl.pointer_type(dtype)) + index, mask, other=0)


@triton.jit
def load_floats(
    section: tl.tensor, float_type: tl.constexpr, index: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """FP8 and bf16 are widened by moving bits, since older GPUs lack the conversions."""
    if float_type == F32:
        values = load_as(section, tl.float32, index, mask)
    elif float_type == F16:
        values = load_as(section, tl.float16, index, mask).to(tl.float32)
    elif float_type == INNER:
        values = load_as(section, tl.int8, index, mask).to(tl.float32)
    elif float_type == INNER_PAIR:
        values = (load_as(section, tl.uint8, index, mask) & 15).to(tl.float32)
    elif float_type == BF16:
        bits = load_as(section, tl.uint16, index, mask).to(tl.uint32)
        values = (bits << 16).to(tl.float32, bitcast=True)
    elif float_type == E8M0:
        bits = load_as(section, tl.uint8, index, mask).to(tl.uint32)
        values = tl.maximum(bits << 23, 1 << 22).to(tl.float32, bitcast=True)
    elif float_type == E5M2:
        bits = load_as(section, tl.uint8, index, mask).to(tl.uint16)
        values = (bits << 8).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        bits = load_as(section, tl.uint8, index, mask).to(tl.uint16)
        half = (bits & 0x80) << 8 | (bits & 0x7F) << 7
        values = half.to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    return values


@triton.jit
def _load_plane(
    section: tl.tensor,
    rows: tl.tensor,
    mask: tl.tensor,
    start: tl.tensor,
    row_columns: tl.constexpr,
    bits: tl.constexpr,
    tile_columns: tl.constexpr,
) -> tl.tensor:
    fields: tl.constexpr = 32 // bits
    words = start // fields + tl.arange(0, tile_columns // fields)
    row_starts = rows // PANEL_ROWS * (row_columns // fields * PANEL_ROWS) + rows % PANEL_ROWS
    packed = load_as(section, tl.int32, row_starts[:, None] + words[None, :] * PANEL_ROWS, mask)
    # Each pass doubles the columns within a thread's registers. A broadcast would cross threads.
    for halvings in tl.static_range(4):
        if 8 >> halvings >= bits:
            packed = tl.interleave(packed, packed >> (8 >> halvings))
    return tl.interleave(packed, packed >> 16) & ((1 << bits) - 1)


@triton.jit
def _load_vectors(
    section: tl.tensor,
    entries: tl.tensor,
    rows: tl.tensor,
    mask: tl.tensor,
    start: tl.tensor,
    layout: tl.constexpr,
    tile_columns: tl.constexpr,
) -> tl.tensor:
    """A row's indices fill whole bytes, and one lies in at most three of them."""
    width: tl.constexpr = layout.run_columns
    bits: tl.constexpr = layout.index_bits
    places = (start // width + tl.arange(0, tile_columns // width))[None, :] * bits
    first = section + rows[:, None] * (layout.columns // width * bits // 8) + places // 8
    stored = tl.load(first, mask, other=0).to(tl.int32)
    for byte in tl.static_range(1, (bits + 14) // 8):
        is_needed = mask & (places % 8 + bits > 8 * byte)
        stored |= tl.load(first + byte, is_needed, other=0).to(tl.int32) << 8 * byte
    words = tl.load(entries + (stored >> places % 8 & ((1 << bits) - 1)))
    if width == 8:
        words = tl.interleave(words, words >> 16)
    words = tl.interleave(words, words >> 8)
    return tl.interleave(words, words >> 4) & 15


@triton.jit
def _look_up(section: tl.tensor, codes: tl.tensor) -> tl.tensor:
    """The 16 bytes of a table fit in registers, which is faster than a load for each code."""
    halves = section.to(tl.pointer_type(tl.int64))
    entries = tl.where(codes < 8, tl.load(halves), tl.load(halves + 1))
    return (entries >> (codes & 7) * 8).to(tl.int32) & 255


@triton.jit
def decode(
    weight: tl.tensor,
    entries: tl.tensor,  # Of its codebook, if it has one.
    rows: tl.tensor,
    is_row: tl.tensor,
    start: tl.tensor,
    layout: tl.constexpr,
    at: tl.constexpr,
    tile_columns: tl.constexpr,
) -> tl.tensor:
    """The listed rows, from packed column `start` on."""
    span: tl.constexpr = min(layout.group_size, tile_columns)
    by_group: tl.constexpr = (rows.shape[0], tile_columns // span, span)
    rows = rows.to(tl.int64) + layout.first_row
    mask = is_row[:, None]
    groups = start // layout.group_size + tl.arange(0, tile_columns // span)
    cells = groups[None, :] * at.padded_rows + rows[:, None]
    outer_cells = start // OUTER_COLUMNS * at.padded_rows + rows[:, None]

    if layout.code_type != 0:
        index = rows[:, None] * layout.columns + start + tl.arange(0, tile_columns)[None, :]
        values = tl.reshape(load_floats(weight + at.codes, layout.code_type, index, mask), by_group)
    else:
        if layout.codebook != 0:
            codes = _load_vectors(
                weight + at.codes, entries, rows, mask, start, layout, tile_columns
            )
        else:
            codes = _load_plane(
                weight + at.codes, rows, mask, start, layout.columns, layout.low_bits, tile_columns
            )
        if layout.high_bits != 0:
            high = weight + at.high_codes
            top = _load_plane(
                high, rows, mask, start, layout.columns, layout.high_bits, tile_columns
            )
            codes |= top << (layout.low_bits if layout.codebook == 0 else 3)
        if layout.table_type == F32:
            values = tl.reshape(load_as(weight + at.table, tl.float32, codes, mask), by_group)
        else:
            if layout.table_type != 0:
                codes = _look_up(weight + at.table, codes)
            values = tl.reshape((codes | CARRIER_BITS).to(tl.float32, bitcast=True), by_group)
            if layout.has_zeros != 0:
                zeros = load_as(weight + at.zeros, tl.uint8, cells, mask).to(tl.int32)
                values -= (zeros | CARRIER_BITS).to(tl.float32, bitcast=True)[:, :, None]
            else:
                values -= 2.0**23 + layout.zero

    if layout.scale_type != 0:
        blocks: tl.constexpr = (at.padded_rows + layout.block_rows - 1) // layout.block_rows
        block_cells = groups[None, :] * blocks + rows[:, None] // layout.block_rows
        if layout.scale_type == INNER_ODD:
            pairs = load_as(weight + at.scales, tl.uint8, cells // 2, mask).to(tl.int32)
            scales = ((pairs >> (rows[:, None] % 2 * 4).to(tl.int32) & 15) * 2 + 1).to(tl.float32)
        else:
            scales = load_floats(weight + at.scales, layout.scale_type, block_cells, mask)
        if at.outer_scales >= 0:
            scales *= load_floats(weight + at.outer_scales, F16, outer_cells, mask)
        values *= scales[:, :, None]
    if layout.has_row_scales != 0:
        values *= load_floats(weight + at.row_scales, F32, rows, is_row)[:, None, None]
    if layout.minimum_type != 0 or layout.scale_type == INNER_PAIR:
        if layout.scale_type == INNER_PAIR:
            minimums = (load_as(weight + at.scales, tl.uint8, cells, mask) >> 4).to(tl.float32)
        else:
            minimums = load_floats(weight + at.minimums, layout.minimum_type, cells, mask)
        if at.outer_minimums >= 0:
            minimums *= load_floats(weight + at.outer_minimums, F16, outer_cells, mask)
        values += minimums[:, :, None]
    return tl.reshape(values, (rows.shape[0], tile_columns))


@triton.jit
def find_expert(
    table: tl.tensor, expert: tl.tensor, expert_count: tl.tensor, layout_index: tl.tensor
) -> tl.tensor:
    """The offset of its bytes, which is negative if it is absent or in another layout."""
    is_listed = (expert >= 0) & (expert < expert_count)
    is_ours = tl.load(table + 2 * expert + 1, is_listed, other=-1) == layout_index
    return tl.multiple_of(tl.load(table + 2 * expert, is_ours, other=-16), 16)
