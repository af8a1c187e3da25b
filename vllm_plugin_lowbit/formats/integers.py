"""What the integer formats share: fields packed into int32 words, groups and act-order."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor

from vllm_plugin_lowbit.formats import settings
from vllm_plugin_lowbit.formats.base import Format, Scheme, noise, sliding
from vllm_plugin_lowbit.formats.configs import is_listed
from vllm_plugin_lowbit.formats.stored import StoredMatrix
from vllm_plugin_lowbit.weight import Grid, QuantizedWeight, ceil_div

WORD_BITS = 32
WORDS_PER_PASS = 1 << 16  # Keeps the int32 temporaries in the cache.


class Calibrated(Format):
    """AWQ's config and GPTQ's, which the same tools write."""

    harmless = (
        f"{settings.AUTO_ROUND_NOTES} {settings.TRANSFORMERS_NOTES} modules_in_block_to_quantize"
    )
    refused: ClassVar = settings.EORA | settings.TWO_LEVELS

    pack_dtype: Literal["int32"] = "int32"
    modules_to_not_convert: list[str] | None = None

    def lists_as_skipped(self, layer: str) -> bool:
        return is_listed(layer, self.modules_to_not_convert)


@dataclass(frozen=True)
class IntegerScheme(Scheme):
    bits: int
    group_size: int  # -1 for one group a row.
    symmetric: bool

    @property
    def midpoint(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def description(self) -> str:
        return f"of {self.bits} bits with group_size {self.group_size}"

    def group_columns(self, columns: int) -> int:
        return columns if self.group_size == -1 else min(self.group_size, columns)

    def groups(self, columns: int) -> int:
        return ceil_div(columns, self.group_columns(columns))

    def words(self, fields: int) -> int:
        return ceil_div(fields * self.bits, WORD_BITS)

    def weight(
        self, codes: Tensor, scales: Tensor, zeros: Tensor | None, permutation: Tensor | None = None
    ) -> QuantizedWeight:
        """Takes codes in input order, and [rows, groups] scales and zero points."""
        group = self.group_columns(codes.shape[1])
        if permutation is not None:
            is_transposed = codes.stride(0) == 1
            codes = codes.T[permutation].T if is_transposed else codes[:, permutation]
        return QuantizedWeight(
            codes,
            self.bits,
            scales=(Grid(scales, 1, group),),
            zero=self.midpoint if zeros is None else Grid(zeros, 1, group),
            permutation=permutation,
        )

    def act_order(self, matrix: StoredMatrix, suffix: str) -> Tensor | None:
        """The columns sorted by the group that `suffix` gives each, or None if they are so."""
        if suffix not in matrix.tensors:
            return None
        groups = matrix.get(suffix, (matrix.columns,), (torch.int32, torch.int64))
        group = self.group_columns(matrix.columns)
        in_order = torch.arange(matrix.columns) // group
        if (groups == in_order).all():
            return None
        sorted_groups, permutation = groups.sort(stable=True)
        if (sorted_groups != in_order).any():
            raise matrix.error(suffix, f"does not put {group} columns in each group")
        return permutation

    def dummy(self, rows: int, columns: int) -> QuantizedWeight:
        spread = self.midpoint / 2
        codes = (noise(rows + columns) * spread).round().clamp(1 - self.midpoint, self.midpoint - 1)
        shape = (rows, self.groups(columns))
        scales = torch.full(shape, 1 / (spread * columns**0.5), dtype=torch.bfloat16)
        zeros = None if self.symmetric else torch.full(shape, self.midpoint, dtype=torch.uint8)
        return self.weight(sliding((codes + self.midpoint).byte(), rows), scales, zeros)


def unpack_fields(
    words: Tensor, bits: int, dim: int, count: int, order: Sequence[int] | None = None
) -> Tensor:
    """The first `count` fields, as uint8, of a matrix of words packed along `dim`, low bits first.

    Fields of 3, 5, 6 or 7 bits run on from one word into the next. `order` gives the place of
    each field in a run of that many.
    """
    period_words = bits if WORD_BITS % bits else 1
    period_fields = period_words * WORD_BITS // bits
    if spare := -words.shape[dim] % period_words:
        words = torch.nn.functional.pad(words, (0, spare) if dim else (0, 0, 0, spare))
    periods = words.unflatten(dim, (-1, period_words))
    run = order or range(period_fields)
    places = [start + place for start in range(0, period_fields, len(run)) for place in run]
    shape = list(periods.shape)
    shape[dim + 1] = period_fields
    fields = torch.empty(shape, dtype=torch.uint8)
    per_pass = ceil_div(WORDS_PER_PASS, periods[0].numel())
    for source, target in zip(periods.split(per_pass), fields.split(per_pass), strict=True):
        for index, place in enumerate(places):
            word, shift = divmod(index * bits, WORD_BITS)
            field = source.select(dim + 1, word) >> shift
            if (low_bits := WORD_BITS - shift) < bits:
                field = field & (1 << low_bits) - 1 | source.select(dim + 1, word + 1) << low_bits
            target.select(dim + 1, place).copy_(field)
        target &= (1 << bits) - 1
    return fields.flatten(dim, dim + 1).narrow(dim, 0, count)
