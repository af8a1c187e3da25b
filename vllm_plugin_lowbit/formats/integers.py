"""What the integer formats share: fields packed into int32 words, groups and act-order."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, cast

import torch
from torch import Tensor

from vllm_plugin_lowbit.formats import settings
from vllm_plugin_lowbit.formats.base import Format, Scheme, noise, sliding
from vllm_plugin_lowbit.formats.fields import WORD_BITS, WordCodes
from vllm_plugin_lowbit.formats.settings import is_listed
from vllm_plugin_lowbit.formats.stored import StoredMatrix
from vllm_plugin_lowbit.weight import Grid, QuantizedWeight, ceil_div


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

    def codes_in(
        self,
        matrix: StoredMatrix,
        words: Tensor,
        packed_dim: int,
        is_transposed: bool = False,
        order: Sequence[int] | None = None,
    ) -> Tensor:
        indices = torch.arange(matrix.rows), torch.arange(matrix.columns)
        codes = WordCodes(*indices, words, self.bits, packed_dim, is_transposed, order)
        return cast(Tensor, codes) if matrix.will_be_cut else codes.unpack()

    def weight(
        self, codes: Tensor, scales: Tensor, zeros: Tensor | None, permutation: Tensor | None = None
    ) -> QuantizedWeight:
        """Takes codes in input order, and [rows, groups] scales and zero points."""
        group = self.group_columns(codes.shape[1])
        if permutation is not None:
            is_transposed = isinstance(codes, Tensor) and codes.stride(0) == 1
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
