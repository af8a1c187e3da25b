"""ggml's block types, read without loss. A block holds 32 to 256 columns of one row."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from vllm_plugin_lowbit.formats.fp4 import E2M1
from vllm_plugin_lowbit.formats.gguf import vector_types
from vllm_plugin_lowbit.formats.gguf.fields import BlockCodes, aligned, codes_of, fields, halves
from vllm_plugin_lowbit.threads import in_parallel
from vllm_plugin_lowbit.weight import Grid, QuantizedWeight, ceil_div, unpacked

IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
BYTES_PER_PIECE = 2 << 20  # Of what is read out of the blocks.


def _levels(inner: torch.Tensor, outer: torch.Tensor, offset: int = 0) -> tuple[Grid, Grid]:
    """A K-quant's small integers, less `offset`, and the fp16 for each 256 columns."""
    small = aligned(inner).view(torch.int8) - offset
    return Grid(small, 1, 256 * outer.shape[1] // small.shape[1]), halves(outer, 256)


def _subtracted(inner: torch.Tensor, outer: torch.Tensor) -> tuple[Grid, Grid]:
    small, large = _levels(inner, outer)
    return small, replace(large, values=-large.values)


def _q4_0(scale: torch.Tensor, codes: torch.Tensor) -> QuantizedWeight:
    return QuantizedWeight(codes_of((codes, 4, 16)), 4, scales=(halves(scale, 32),), zero=8)


def _q4_1(scale: torch.Tensor, minimum: torch.Tensor, codes: torch.Tensor) -> QuantizedWeight:
    return replace(_q4_0(scale, codes), zero=0, minimums=(halves(minimum, 32),))


def _q5_0(scale: torch.Tensor, high: torch.Tensor, low: torch.Tensor) -> QuantizedWeight:
    codes = codes_of((low, 4, 16), (high, 1, 1))
    return QuantizedWeight(codes, 5, scales=(halves(scale, 32),), zero=16)


def _q5_1(scale: torch.Tensor, minimum: torch.Tensor, *codes: torch.Tensor) -> QuantizedWeight:
    return replace(_q5_0(scale, *codes), zero=0, minimums=(halves(minimum, 32),))


def _q8_0(scale: torch.Tensor, codes: torch.Tensor) -> QuantizedWeight:
    unsigned = codes_of((codes, 8, 32), flip=128)
    return QuantizedWeight(unsigned, 8, scales=(halves(scale, 32),), zero=128)


def _q2_k(
    pairs: torch.Tensor, codes: torch.Tensor, scale: torch.Tensor, minimum: torch.Tensor
) -> QuantizedWeight:
    scales, minimums = _levels(pairs & 15, scale), _subtracted(pairs >> 4, minimum)
    return QuantizedWeight(codes_of((codes, 2, 32)), 2, scales=scales, minimums=minimums)


def _q3_k(
    high: torch.Tensor,
    low: torch.Tensor,
    inner_low: torch.Tensor,
    inner_high: torch.Tensor,
    scale: torch.Tensor,
) -> QuantizedWeight:
    inner = fields(inner_low, 4, 8) | fields(inner_high, 2, 4) << 4
    codes = codes_of((low, 2, 32), (high, 1, 32))
    return QuantizedWeight(codes, 3, scales=_levels(inner, scale, 32), zero=4)


def _q4_k(
    scale: torch.Tensor, minimum: torch.Tensor, inner: torch.Tensor, codes: torch.Tensor
) -> QuantizedWeight:
    """Four 6-bit values have a byte each. Four more have a nibble, and those bytes' top bits."""
    first_scales, first_minimums, nibbles = (  # Four bytes at a time.
        aligned(part).view(torch.int32) for part in inner.split(4, dim=2)
    )
    scales, minimums = (
        torch.stack([first & 0x3F3F3F3F, low & 0x0F0F0F0F | first >> 2 & 0x30303030], dim=2).view(
            torch.uint8
        )
        for first, low in ((first_scales, nibbles), (first_minimums, nibbles >> 4))
    )
    return QuantizedWeight(
        codes_of((codes, 4, 32)),
        4,
        scales=_levels(scales, scale),
        minimums=_subtracted(minimums, minimum),
    )


def _q5_k(*parts: torch.Tensor) -> QuantizedWeight:
    scale, minimum, inner, high, low = parts
    weight = _q4_k(scale, minimum, inner, low)
    return replace(weight, codes=codes_of((low, 4, 32), (high, 1, 32)), bits=5)


def _q6_k(
    low: torch.Tensor, high: torch.Tensor, inner: torch.Tensor, scale: torch.Tensor
) -> QuantizedWeight:
    codes = codes_of((low, 4, 64), (high, 2, 32))
    return QuantizedWeight(codes, 6, scales=_levels(inner, scale), zero=32)


def _iq4_nl(scale: torch.Tensor, codes: torch.Tensor) -> QuantizedWeight:
    return replace(_q4_0(scale, codes), table=IQ4, zero=0)


def _iq4_xs(
    scale: torch.Tensor, inner_high: torch.Tensor, inner_low: torch.Tensor, codes: torch.Tensor
) -> QuantizedWeight:
    inner = fields(inner_low, 4, 1) | fields(inner_high, 2, 1) << 4
    return QuantizedWeight(codes_of((codes, 4, 16)), 4, IQ4, _levels(inner, scale, 32))


def _mxfp4(exponent: torch.Tensor, codes: torch.Tensor) -> QuantizedWeight:
    scales = Grid(aligned(exponent).view(torch.float8_e8m0fnu), 1, 32)
    return QuantizedWeight(codes_of((codes, 4, 16)), 4, E2M1, (scales,))


def _nvfp4(scales: torch.Tensor, codes: torch.Tensor) -> QuantizedWeight:
    """The scales have no sign, and the byte that would be NaN is 0."""
    stored = aligned(scales)
    sizes = (stored & 0x7F).masked_fill_(stored == 0x7F, 0).view(torch.float8_e4m3fn)
    return QuantizedWeight(codes_of((codes, 4, 8)), 4, E2M1, (Grid(sizes, 1, 16),))


def _tq2_0(codes: torch.Tensor, scale: torch.Tensor) -> QuantizedWeight:
    return QuantizedWeight(codes_of((codes, 2, 32)), 2, scales=(halves(scale, 256),), zero=1)


def _q2_0(scale: torch.Tensor, codes: torch.Tensor) -> QuantizedWeight:
    return QuantizedWeight(codes_of((codes, 2, 1)), 2, scales=(halves(scale, 64),), zero=1)


def _floats(values: torch.Tensor, name: str) -> QuantizedWeight:
    return QuantizedWeight(aligned(values).view(FLOAT_TYPES[name]))


class BlockType(NamedTuple):
    number: int  # In a file.
    parts: tuple[int, ...]  # The bytes of each of a block's fields.
    read: Callable[..., QuantizedWeight]  # Takes each as [rows, blocks, bytes].


FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
TYPES = {
    "F32": BlockType(0, (4,), lambda data: _floats(data, "F32")),
    "F16": BlockType(1, (2,), lambda data: _floats(data, "F16")),
    "BF16": BlockType(30, (2,), lambda data: _floats(data, "BF16")),
    "Q1_0": BlockType(41, (2, 16), vector_types.q1_0),
    "Q2_0": BlockType(42, (2, 16), _q2_0),
    "Q4_0": BlockType(2, (2, 16), _q4_0),
    "Q4_1": BlockType(3, (2, 2, 16), _q4_1),
    "Q5_0": BlockType(6, (2, 4, 16), _q5_0),
    "Q5_1": BlockType(7, (2, 2, 4, 16), _q5_1),
    "Q8_0": BlockType(8, (2, 32), _q8_0),
    "Q2_K": BlockType(10, (16, 64, 2, 2), _q2_k),
    "Q3_K": BlockType(11, (32, 64, 8, 4, 2), _q3_k),
    "Q4_K": BlockType(12, (2, 2, 12, 128), _q4_k),
    "Q5_K": BlockType(13, (2, 2, 12, 32, 128), _q5_k),
    "Q6_K": BlockType(14, (128, 64, 16, 2), _q6_k),
    "IQ4_NL": BlockType(20, (2, 16), _iq4_nl),
    "IQ4_XS": BlockType(23, (2, 2, 4, 128), _iq4_xs),
    "MXFP4": BlockType(39, (1, 16), _mxfp4),
    "NVFP4": BlockType(40, (4, 32), _nvfp4),
    "TQ2_0": BlockType(35, (64, 2), _tq2_0),
    "TQ1_0": BlockType(34, (32, 16, 4, 2), vector_types.tq1_0),
    "IQ1_S": BlockType(19, (2, 32, 16), vector_types.iq1_s),
    "IQ1_M": BlockType(29, (32, 16, 8), vector_types.iq1_m),
    "IQ2_XXS": BlockType(16, (2, 64), vector_types.iq2_xxs),
    "IQ2_XS": BlockType(17, (2, 64, 8), vector_types.iq2_xs),
    "IQ2_S": BlockType(22, (2, 32, 32, 8, 8), vector_types.iq2_s),
    "IQ3_XXS": BlockType(18, (2, 64, 32), vector_types.iq3_xxs),
    "IQ3_S": BlockType(21, (2, 64, 8, 32, 4), vector_types.iq3_s),
}
_BY_NAME_OR_NUMBER = TYPES | {kind.number: kind for kind in TYPES.values()}


def read_blocks(
    data: torch.Tensor, ggml_type: int | str, *, unpack: bool = True
) -> QuantizedWeight:
    """Reads a matrix from uint8 [rows, bytes of a row], given its type's name or number.

    The types IQ1 to IQ3 need the `gguf` package, for their codebooks. Without `unpack`, the
    codes may be `StoredCodes`.
    """
    if data.dim() != 2 or data.dtype != torch.uint8 or not data.numel():
        raise ValueError(f"data must be a uint8 matrix, not {data.dtype} {list(data.shape)}")
    if (kind := _BY_NAME_OR_NUMBER.get(ggml_type)) is None:
        raise ValueError(f"lowbit cannot decode the type {getattr(ggml_type, 'name', ggml_type)}")
    if data.shape[1] % sum(kind.parts):
        raise ValueError(
            f"a row of {data.shape[1]} bytes is no whole number of {sum(kind.parts)}-byte blocks"
        )
    blocks = data.cpu().contiguous().unflatten(1, (-1, sum(kind.parts)))

    def read(piece: torch.Tensor) -> QuantizedWeight:
        weight = kind.read(*piece.split(kind.parts, dim=2))
        return unpacked(weight) if unpack else weight

    return read(blocks) if data.numel() <= BYTES_PER_PIECE else _read_in_pieces(blocks, read)


def _read_in_pieces(
    blocks: torch.Tensor, read: Callable[[torch.Tensor], QuantizedWeight]
) -> QuantizedWeight:
    """A few rows stay in the cache."""
    first = read(blocks[:1])
    wholes = [part.new_empty(len(blocks), part.shape[1]) for part in _tensors_of(first)]

    def read_into(piece: torch.Tensor, *targets: torch.Tensor) -> None:
        for target, part in zip(targets, _tensors_of(read(piece)), strict=True):
            target.copy_(part)

    rows = ceil_div(BYTES_PER_PIECE, sum(whole[0].nbytes for whole in wholes))
    if rows >= len(blocks):
        return read(blocks)
    in_parallel(read_into, *(whole.split(rows) for whole in (blocks, *wholes)))
    stored: Any = first.codes
    codes: Any = stored.extended(len(blocks)) if isinstance(stored, BlockCodes) else wholes.pop(0)
    grids = [replace(grid, values=wholes.pop(0)) for grid in first.all_grids]
    indices, count = grids.pop() if first.indices else None, len(first.scales)
    scales, minimums = tuple(grids[:count]), tuple(grids[count:])
    return replace(first, codes=codes, scales=scales, minimums=minimums, indices=indices)


def _tensors_of(weight: QuantizedWeight) -> list[torch.Tensor]:
    parts = weight.codes, *(grid.values for grid in weight.all_grids)
    return [part for part in parts if isinstance(part, torch.Tensor)]
