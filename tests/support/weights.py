"""Random weights in every scheme that `QuantizedWeight` holds."""

from dataclasses import replace
from functools import cache, partial

import torch

from vllm_plugin_lowbit import QuantizedWeight
from vllm_plugin_lowbit.weight import SIGN, Codebook, Grid, ceil_div

E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)
WIDE_TABLE = (-127, -100, -80, -60, -45, -30, -20, -9, 1, 12, 25, 40, 55, 70, 90, 128)
FLOAT_TABLE = tuple(torch.linspace(-1, 1.1, 16).tan().tolist())  # Like NF4's, it fits no integers.


def scale_grid(rows, columns, block, dtype):
    shape = (ceil_div(rows, block[0]), ceil_div(columns, block[1]))
    return Grid((torch.rand(shape) * 3 + 0.25).div(16).to(dtype), *block)


def integers(rows, columns, bits=4, group=32, zeros=True, dtype=torch.float16, shuffled=False):
    scales = scale_grid(rows, columns, (1, group or columns), dtype)
    points = torch.randint(1 << bits, scales.values.shape, dtype=torch.uint8)
    return QuantizedWeight(
        torch.randint(1 << bits, (rows, columns), dtype=torch.uint8),
        bits,
        scales=(scales,),
        zero=Grid(points, 1, scales.columns) if zeros else 1 << bits - 1,
        permutation=torch.randperm(columns) if shuffled else None,
    )


def with_minimums(rows, columns, **options):
    weight = integers(rows, columns, **options)
    scales = weight.scales[0]
    values = torch.rand(scales.values.shape).neg().to(scales.values.dtype)
    return replace(weight, minimums=(replace(scales, values=values),))


def two_levels(rows, columns, bits=4, group=32, inner=(0, 64), minimums=True):
    """As GGUF's K-quants."""

    def levels(size):
        small = torch.randint(*inner, (rows, ceil_div(columns, group)), dtype=torch.int8)
        outer = (torch.rand(rows, ceil_div(columns, 256)) + 1) * size / inner[1]
        return Grid(small, 1, group), Grid(outer.half(), 1, 256)

    codes = torch.randint(1 << bits, (rows, columns), dtype=torch.uint8)
    offsets = {"minimums": levels(-0.5)} if minimums else {"zero": 1 << bits - 1}
    return QuantizedWeight(codes, bits, scales=levels(1 / (1 << bits)), **offsets)


def floats(rows, columns, dtype, block=None):
    scales = (scale_grid(rows, columns, block, torch.float32),) if block else ()
    return QuantizedWeight(torch.randn(rows, columns).to(dtype), scales=scales)


def table(rows, columns, values, group, dtype, outer=None):
    scales = [scale_grid(rows, columns, (1, group), dtype)]
    if outer:
        scales.append(scale_grid(rows, columns, outer, torch.float32))
    codes = torch.randint(16, (rows, columns), dtype=torch.uint8)
    return QuantizedWeight(codes, 4, values, tuple(scales))


@cache
def codebook(count, width, magnitudes):
    generator = torch.Generator().manual_seed(count)
    entries = torch.randint(magnitudes, (count, width), generator=generator)
    return Codebook(entries.byte(), has_signs=True)


def vectors(rows, columns, count, width, group, largest, magnitudes=SIGN):
    """As ggml's types of 1 to 3 bits are, with odd inner scales."""
    book, sizes = codebook(count, width, magnitudes), torch.linspace(1, largest, SIGN).round() / 8
    indices = torch.randint(count, (rows, ceil_div(columns, width)))
    codes = book.entries[indices].flatten(1)[:, :columns]
    codes = codes | SIGN * torch.randint_like(codes, 2)
    odd = 2 * torch.randint(16, (rows, ceil_div(columns, group)), dtype=torch.int8) + 1
    outer = scale_grid(rows, columns, (1, 256), torch.float16)
    scales = Grid(odd, 1, group), replace(outer, values=outer.values / 16)
    values, places = tuple(torch.cat([sizes, -sizes]).tolist()), Grid(indices.short(), 1, width)
    return QuantizedWeight(codes, 4, values, scales, codebook=book, indices=places)


SCHEMES = {
    **{f"int{bits}": partial(integers, bits=bits) for bits in range(2, 9)},
    "int4-g128-symmetric": partial(integers, group=128, zeros=False, dtype=torch.bfloat16),
    "int4-g16": partial(integers, group=16, dtype=torch.float32),
    "int4-g24": partial(integers, group=24),
    "int4-g64-act-order": partial(integers, group=64, shuffled=True),
    "int4-g384": partial(integers, group=384),
    "int8-channel": partial(integers, bits=8, group=None, zeros=False),
    "int8-g16-symmetric": partial(integers, bits=8, group=16, zeros=False),
    "mxfp4": partial(table, values=E2M1, group=32, dtype=torch.float8_e8m0fnu),
    "nvfp4": partial(table, values=E2M1, group=16, dtype=torch.float8_e4m3fn, outer=(9999, 9999)),
    "two-level-table": partial(table, values=WIDE_TABLE, group=32, dtype=torch.half, outer=(1, 64)),
    "float-table": partial(table, values=FLOAT_TABLE, group=64, dtype=torch.float32),
    "vectors": partial(vectors, count=2000, width=8, group=16, largest=43),
    "half-vectors": partial(vectors, count=300, width=4, group=32, largest=15),
    "e4m3-block": partial(floats, dtype=torch.float8_e4m3fn, block=(128, 128)),
    "e5m2-channel": partial(floats, dtype=torch.float8_e5m2, block=(1, 9999)),
    "fp16": partial(floats, dtype=torch.float16),
    "bf16": partial(floats, dtype=torch.bfloat16),
    "fp32": partial(floats, dtype=torch.float32),
    "int4-minimums": with_minimums,
    "int4-g128-minimums": partial(with_minimums, group=128, dtype=torch.float32),
    "int5-minimums": partial(with_minimums, bits=5, dtype=torch.bfloat16),
    "int4-two-levels": two_levels,
    "int2-two-levels": partial(two_levels, bits=2, group=16, inner=(0, 16)),
    "int6-two-levels": partial(two_levels, bits=6, group=16, inner=(-128, 128), minimums=False),
}
GPU_SCHEMES = SCHEMES | {
    "int4-g128-two-levels": partial(two_levels, group=128, inner=(-32, 32), minimums=False),
    "int4-channel": partial(integers, group=None),
    "e4m3-channel": partial(floats, dtype=torch.float8_e4m3fn, block=(1, 9999)),
    "e4m3-tensor": partial(floats, dtype=torch.float8_e4m3fn, block=(9999, 9999)),
    "e4m3-g128": partial(floats, dtype=torch.float8_e4m3fn, block=(1, 128)),
}
