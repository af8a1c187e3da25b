"""The few integers that describe a weight packed for a GPU, and where its sections lie.

There is one layout for each scheme, whatever the GPU, and every kernel that takes the scheme reads
it. So a kernel can stand in for another without repacking.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from vllm_plugin_lowbit.weight import ceil_div

PANEL_ROWS = 32
COLUMN_MULTIPLE = 128
FP8_BLOCK = 128
SECTION_ALIGNMENT = 256
ABSENT = -1

# A layout names a float type by its index here. As the type of codes, 0 means integers.
FLOAT_TYPES = (
    None,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.float8_e8m0fnu,
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.int8,  # An inner level, which has an outer one in fp16 for each 128 columns.
    torch.uint8,  # The same, with a scale in its low nibble and a minimum in its high one.
    # An odd inner level below 32, stored as its half, two rows to a byte.
    torch.uint4,  # type: ignore[attr-defined]
)
E4M3, E5M2, E8M0, F16, BF16, F32, INNER, INNER_PAIR, INNER_ODD = range(1, len(FLOAT_TYPES))


class Layout(NamedTuple):
    """An element is `(value - zero) * scale * row scale + minimum`."""

    rows: int
    inputs: int
    first_row: int  # The padding before row 0, where a shard starts inside a block.
    columns: int
    group_size: int  # Columns that share a scale, a zero point and a minimum.
    block_rows: int  # Rows that share a scale.
    code_type: int
    low_bits: int  # An integer code is split into two planes whose widths divide 32.
    high_bits: int
    table_type: int  # Of its 16 values: uint8 or fp32.
    zero: int
    has_zeros: int
    scale_type: int
    has_row_scales: int
    minimum_type: int
    has_column_map: int
    has_input_scale: int
    # With a codebook, the codes are each row's indices, bit after bit. Signs are the high plane.
    codebook: int = 0
    index_bits: int = 0
    run_columns: int = 0

    @property
    def padded_rows(self) -> int:
        return ceil_div(self.first_row + self.rows, PANEL_ROWS) * PANEL_ROWS

    @property
    def index_bytes(self) -> int:
        return ceil_div(self.columns // self.run_columns * self.index_bits, 8)

    @property
    def is_int4(self) -> bool:
        """Whether it is csrc/cuda/int4.h's."""
        bits = (self.low_bits, self.high_bits)
        return bits == (4, 0) and not self.table_type and self.group_size >= 32

    @property
    def is_block_fp8(self) -> bool:
        return self.block_rows == FP8_BLOCK

    @property
    def is_row_scaled_fp8(self) -> bool:
        return self.code_type == E4M3 and not self.scale_type

    def is_plain(self, dtype: torch.dtype) -> bool:
        return FLOAT_TYPES[self.code_type] == dtype and not (self.scale_type or self.has_row_scales)


Packed = tuple[torch.Tensor, Layout]


def parse_layouts(fields: Sequence[int]) -> list[Layout]:
    size = len(Layout._fields)
    if len(fields) % size or not fields:
        raise ValueError("This weight was not packed for a GPU. Pack it again for its device.")
    return [Layout(*fields[start : start + size]) for start in range(0, len(fields), size)]


class Offsets(NamedTuple):
    """In bytes, or ABSENT."""

    column_map: int
    table: int
    input_scale: int
    codes: int
    high_codes: int
    scales: int
    zeros: int
    minimums: int
    outer_scales: int
    outer_minimums: int
    row_scales: int
    end: int
    padded_rows: int  # The layout's, since Triton sees a tuple's fields and not its properties.


class Section(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    row_axis: int | None  # Along which the sections of two weights are joined.

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@functools.cache
def sections_of(layout: Layout) -> dict[str, Section]:
    rows, groups = layout.padded_rows, layout.columns // layout.group_size

    def plane(bits: int) -> Section:
        words = layout.columns * bits // 32
        return Section(torch.int32, (rows // PANEL_ROWS, words, PANEL_ROWS), 0)

    def floats(float_type: int, shape: tuple[int, ...], row_axis: int | None) -> Section | None:
        dtype = FLOAT_TYPES[float_type]
        return Section(dtype, shape, row_axis) if dtype else None

    outer = Section(torch.float16, (layout.columns // COLUMN_MULTIPLE, rows), 1)
    has_inner_minimums = layout.minimum_type == INNER or layout.scale_type == INNER_PAIR
    possible = {
        "column_map": layout.has_column_map and Section(torch.int32, (layout.columns,), None),
        "table": floats(layout.table_type, (16,), None),
        "input_scale": layout.has_input_scale and Section(torch.float32, (1,), None),
        "codes": floats(layout.code_type, (rows, layout.columns), 0) or plane(layout.low_bits),
        "high_codes": layout.high_bits and plane(layout.high_bits),
        "scales": floats(layout.scale_type, (groups, ceil_div(rows, layout.block_rows)), 1),
        "zeros": layout.has_zeros and Section(torch.uint8, (groups, rows), 1),
        "minimums": floats(layout.minimum_type, (groups, rows), 1),
        "outer_scales": layout.scale_type >= INNER and outer,
        "outer_minimums": has_inner_minimums and outer,
        "row_scales": layout.has_row_scales and Section(torch.float32, (rows,), 0),
    }
    if layout.codebook:
        possible["codes"] = Section(torch.uint8, (rows, layout.index_bytes), 0)
    if layout.scale_type == INNER_ODD:
        possible["scales"] = Section(torch.uint8, (groups, rows // 2), 1)
    return {name: section for name, section in possible.items() if isinstance(section, Section)}


@functools.cache
def offsets_of(layout: Layout) -> Offsets:
    offsets, end = dict.fromkeys(Offsets._fields, ABSENT), 0
    for name, section in sections_of(layout).items():
        offsets[name] = end
        end += ceil_div(section.size, SECTION_ALIGNMENT) * SECTION_ALIGNMENT
    return Offsets(**offsets | {"end": end, "padded_rows": layout.padded_rows})


def view(
    data: torch.Tensor, layout: Layout, name: str, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """One section, in its own dtype or with its last dimension cast to `dtype`."""
    section, start = sections_of(layout)[name], getattr(offsets_of(layout), name)
    own_bytes = data[start : start + section.size]
    return own_bytes.view(dtype or section.dtype).view(*section.shape[:-1], -1)


# Integer codes lie in tensor-core order, [panel][word][row in the panel]. A word's even columns are
# in its low half and its odd ones in its high half, as in csrc/cuda/int4.h. These are the widths of
# the low and the high plane. 7 bits would need three.
PLANES = {2: (2, 0), 3: (2, 1), 4: (4, 0), 5: (4, 1), 6: (4, 2), 7: (8, 0), 8: (8, 0)}


def _shifts(bits: int) -> list[int]:
    return [column // 2 * bits + column % 2 * 16 for column in range(32 // bits)]


def index_bytes(indices: torch.Tensor, bits: int) -> torch.Tensor:
    """Each row's indices, low bits first. Eight of them fill whole bytes."""
    eights = indices.int().unflatten(1, (-1, 8))
    packed = eights.new_zeros(*eights.shape[:2], bits + 2)
    for place in range(8):
        first, shift = divmod(place * bits, 8)
        for byte in range(3):
            packed[..., first + byte] |= eights[..., place] << shift >> 8 * byte
    return packed[..., :bits].byte().flatten(1)


def write_plane(words: torch.Tensor, codes: torch.Tensor, sources: torch.Tensor, bits: int) -> None:
    """Fills `words` from the low `bits` of the columns of `codes` that `sources` names."""
    placed = codes.new_zeros(len(words) * PANEL_ROWS, len(sources))
    masks = (sources >= 0).byte() * ((1 << bits) - 1)
    placed[: len(codes)] = codes.index_select(1, sources.clamp(min=0)) & masks
    fields = placed.view(len(words), PANEL_ROWS, -1, 32 // bits).transpose(1, 2)
    words.zero_()
    for column, shift in enumerate(_shifts(bits)):
        words |= fields[..., column].int() << shift


def read_plane(words: torch.Tensor, bits: int) -> torch.Tensor:
    """The [rows, columns] codes of whole panels."""
    fields = torch.stack([words >> shift for shift in _shifts(bits)], dim=-1) & ((1 << bits) - 1)
    return fields.transpose(1, 2).reshape(len(words) * PANEL_ROWS, -1)
