"""ggml's types of 1 to 3 bits, in which a code stands for a short vector from a codebook."""

import functools
import itertools

import torch
from torch import Tensor

from vllm_plugin_lowbit.formats.gguf.fields import aligned, fields, halves
from vllm_plugin_lowbit.weight import SIGN, Codebook, Grid, QuantizedWeight

Vectors = tuple[Codebook, tuple[float, ...]]  # With the value of each code.

POWERS_OF_3 = (1, 3, 9, 27, 81)


def _table(values: list[float]) -> tuple[float, ...]:
    return tuple(values + [0.0] * (16 - len(values)))


@functools.cache
def _stored_grid(name: str) -> tuple[Tensor, list[float]]:
    """The `gguf` package's vectors, as places in its list of values."""
    from gguf import quants

    kind = getattr(quants, name)
    kind.init_grid()
    values = torch.tensor(kind.grid_map, dtype=torch.float32, device="cpu")
    vectors = torch.from_numpy(kind.grid.reshape(kind.grid_shape))
    return torch.searchsorted(values, vectors).byte(), values.tolist()


@functools.cache
def _signed(name: str, unit: float) -> Vectors:
    entries, values = _stored_grid(name)
    sizes = _table([value * unit for value in values])[:SIGN]
    return Codebook(entries, has_signs=True), (*sizes, *(-size for size in sizes))


@functools.cache
def _shifted() -> Vectors:
    """IQ1 adds an eighth to each value, or takes one off. An index's top bit says which."""
    entries, values = _stored_grid("IQ1_S")
    table = [value + shift for shift in (0.125, -0.125) for value in values]
    return Codebook(torch.cat([entries, entries + len(values)])), _table(table)


@functools.cache
def _ternary() -> Vectors:
    every = list(itertools.product(range(3), repeat=8))
    return Codebook(torch.tensor(every, dtype=torch.uint8, device="cpu")), _table([-1.0, 0.0, 1.0])


@functools.cache
def _binary() -> Vectors:
    every = [[byte >> place & 1 for place in range(8)] for byte in range(256)]
    return Codebook(torch.tensor(every, dtype=torch.uint8, device="cpu")), _table([-1.0, 1.0])


def _weight(
    vectors: Vectors, indices: Tensor, signs: Tensor | None, *scales: Grid
) -> QuantizedWeight:
    """`signs` has a byte for each eight columns."""
    (book, table), indices = vectors, indices.reshape(len(indices), -1)
    words = book.entries.view(torch.int64 if book.width == 8 else torch.int32).flatten()
    codes = words.index_select(0, indices.flatten().int()).view(torch.uint8).view(len(indices), -1)
    if signs is not None:
        spread = _spread_signs().index_select(0, signs.flatten().int())
        codes |= spread.view(torch.uint8).view(codes.shape)
    places = Grid(indices.short(), 1, book.width)
    return QuantizedWeight(codes, 4, table, scales, codebook=book, indices=places)


@functools.cache
def _spread_signs() -> Tensor:
    """By a byte of signs, eight codes' sign bits. From 256 on, the last sign makes them even."""
    lasts = [*range(256), *(bits | bits.bit_count() % 2 << 7 for bits in range(128))]
    bits = [[SIGN * (byte >> place & 1) for place in range(8)] for byte in lasts]
    return torch.tensor(bits, dtype=torch.uint8, device="cpu").view(torch.int64).flatten()


def _even_signs(sevens: Tensor) -> Tensor:
    return 256 + (sevens & 127)


def _words(stored: Tensor, dtype: torch.dtype) -> Tensor:
    return aligned(stored).view(dtype).int()


def _split(words: Tensor, bits: int, count: int = 4) -> Tensor:
    """Each word's lowest fields, in a new last dimension."""
    return words[..., None] >> torch.arange(0, count * bits, bits).int() & (1 << bits) - 1


def _odd(halved: Tensor, outer: Tensor) -> tuple[Grid, Grid]:
    """Every type's small scales are odd, and it stores half of each."""
    inner = (2 * halved.reshape(len(halved), -1) + 1).to(torch.int8)
    return Grid(inner, 1, 256 * outer.shape[1] // inner.shape[1]), halves(outer, 256)


def _with_high_bits(low: Tensor, high: Tensor) -> Tensor:
    return aligned(low).int() | high.reshape(len(low), -1).int() << 8


def iq1_s(scale: Tensor, low: Tensor, rest: Tensor) -> QuantizedWeight:
    words = _words(rest, torch.uint16)
    indices = _with_high_bits(low, _split(words, 3) | words[..., None] >> 15 << 3)
    return _weight(_shifted(), indices, None, *_odd(words >> 12 & 7, scale))


def iq1_m(low: Tensor, high: Tensor, scales: Tensor) -> QuantizedWeight:
    """The block's scale lies in the top four bits of four words."""
    words = _words(scales, torch.uint16).view(len(low), -1, 4)
    outer = (words >> 12 << torch.arange(0, 16, 4)).sum(2, keepdim=True).to(torch.uint16)
    levels = _odd(_split(words, 3), outer.view(torch.uint8))
    return _weight(_shifted(), _with_high_bits(low, fields(high, 4, 1)), None, *levels)


def iq2_xxs(scale: Tensor, groups: Tensor) -> QuantizedWeight:
    indices, rest = groups.reshape(len(groups), -1, 8).split(4, dim=2)
    words = _words(rest, torch.int32)
    signs, levels = _even_signs(_split(words, 7)), _odd(words >> 28 & 15, scale)
    return _weight(_signed("IQ2_XXS", 1 / 8), aligned(indices), signs, *levels)


def iq2_xs(scale: Tensor, codes: Tensor, inner: Tensor) -> QuantizedWeight:
    words, levels = _words(codes, torch.uint16), _odd(fields(inner, 4, 1), scale)
    return _weight(_signed("IQ2_XS", 1 / 8), words & 511, _even_signs(words >> 9), *levels)


def iq2_s(
    scale: Tensor, low: Tensor, signs: Tensor, high: Tensor, inner: Tensor
) -> QuantizedWeight:
    indices, levels = _with_high_bits(low, fields(high, 2, 1)), _odd(fields(inner, 4, 1), scale)
    return _weight(_signed("IQ2_S", 1 / 8), indices, aligned(signs), *levels)


def iq3_xxs(scale: Tensor, indices: Tensor, rest: Tensor) -> QuantizedWeight:
    words = _words(rest, torch.int32)
    signs, levels = _even_signs(_split(words, 7)), _odd(words >> 28 & 15, scale)
    return _weight(_signed("IQ3_XXS", 1 / 4), aligned(indices), signs, *levels)


def iq3_s(
    scale: Tensor, low: Tensor, high: Tensor, signs: Tensor, inner: Tensor
) -> QuantizedWeight:
    indices, levels = _with_high_bits(low, fields(high, 1, 1)), _odd(fields(inner, 4, 1), scale)
    return _weight(_signed("IQ3_S", 1), indices, aligned(signs), *levels)


def q1_0(scale: Tensor, bits: Tensor) -> QuantizedWeight:
    """Each bit is a sign. No layout has codes so narrow, so a byte of them counts as a vector."""
    return _weight(_binary(), aligned(bits), None, halves(scale, 128))


def tq1_0(first: Tensor, second: Tensor, last: Tensor, scale: Tensor) -> QuantizedWeight:
    """A byte is a fraction in base 3. Each run of bytes holds its first digits, then its next."""
    digits = [
        (run * power).short() * 3 >> 8
        for run, count in ((first, 5), (second, 5), (last, 4))
        for power in POWERS_OF_3[:count]
    ]
    octets = torch.cat(digits, dim=2).view(len(first), -1, 8)
    indices = (octets * 3 ** torch.arange(7, -1, -1).short()).sum(2, dtype=torch.int16)
    return _weight(_ternary(), indices, None, halves(scale, 256))
