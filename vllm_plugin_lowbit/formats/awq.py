"""AWQ in AutoAWQ's GEMM layout."""

from typing import Annotated, ClassVar, Literal

import torch
from pydantic import AliasChoices, BeforeValidator, Field

from vllm_plugin_lowbit.formats.base import Scheme
from vllm_plugin_lowbit.formats.fields import unpack_fields
from vllm_plugin_lowbit.formats.integers import Calibrated, IntegerScheme
from vllm_plugin_lowbit.formats.settings import GroupSize
from vllm_plugin_lowbit.formats.stored import StoredMatrix
from vllm_plugin_lowbit.weight import QuantizedWeight

NIBBLE_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)
AnyCase = BeforeValidator(lambda value: str(value).lower())


class Awq(Calibrated):
    quant_method = "awq"
    suffixes: ClassVar = {"qweight": 1, "qzeros": 1, "scales": 1}
    # AutoAWQ's choice of kernels, and what GPTQModel adds that the stored tensors say as well.
    harmless = "do_fuse fuse_max_seq_len modules_to_fuse desc_act sym dynamic meta"

    bits: Literal[4] = Field(validation_alias=AliasChoices("bits", "w_bit"))
    group_size: GroupSize = Field(validation_alias=AliasChoices("group_size", "q_group_size"))
    zero_point: bool = True
    version: Annotated[Literal["gemm"], AnyCase] = "gemm"
    format: Annotated[Literal["gemm"], AnyCase] = "gemm"  # GPTQModel's names for the version.
    checkpoint_format: Annotated[Literal["gemm"], AnyCase] = "gemm"

    def scheme_for(self, layer: str) -> Scheme:
        return AwqScheme(self.bits, self.group_size, symmetric=not self.zero_point)


class AwqScheme(IntegerScheme):
    optional = ("qzeros",)

    @property
    def required(self) -> tuple[str, ...]:
        return ("qweight", "scales") if self.symmetric else tuple(Awq.suffixes)

    def read(self, matrix: StoredMatrix) -> QuantizedWeight:
        scales = matrix.scales(
            "scales", (self.groups(matrix.columns), matrix.rows), self.description
        )
        words = self._words(matrix, "qweight", matrix.columns)
        codes = self.codes_in(matrix, words, 1, is_transposed=True, order=NIBBLE_ORDER)
        return self.weight(codes, scales.T, self._zeros(matrix))

    def changes_nothing(self, matrix: StoredMatrix, suffix: str) -> bool:
        zeros = self._zeros(matrix)
        return zeros is None or bool((zeros == self.midpoint).all())

    def _zeros(self, matrix: StoredMatrix) -> torch.Tensor | None:
        if "qzeros" not in matrix.tensors:
            return None
        words = self._words(matrix, "qzeros", self.groups(matrix.columns))
        return unpack_fields(words, self.bits, 1, matrix.rows, NIBBLE_ORDER).T

    def _words(self, matrix: StoredMatrix, suffix: str, height: int) -> torch.Tensor:
        shape = (height, self.words(matrix.rows))
        return matrix.get(suffix, shape, [torch.int32], self.description)
