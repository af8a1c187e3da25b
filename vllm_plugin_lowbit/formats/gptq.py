"""GPTQ, as AutoGPTQ, GPTQModel and optimum write it."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from pydantic import AliasChoices, Field

from vllm_plugin_lowbit.formats.base import Scheme
from vllm_plugin_lowbit.formats.fields import WORD_BITS, unpack_fields
from vllm_plugin_lowbit.formats.integers import Calibrated, IntegerScheme
from vllm_plugin_lowbit.formats.settings import (
    EORA,
    ROTATIONS,
    TRANSFORMERS_NOTES,
    GroupSize,
    Settings,
    matches,
)
from vllm_plugin_lowbit.formats.stored import StoredMatrix
from vllm_plugin_lowbit.weight import QuantizedWeight

# How a zero point is stored: as it is (v2), or less one (v1). A zero of 0 then wraps around, and
# where GPTQModel has subtracted from whole words it also borrows from the next field.
ZeroEncoding = Literal["exact", "field minus one", "word minus ones"]
Bits = Literal[2, 3, 4, 8]


class DynamicRule(Settings):
    """GPTQModel's settings for the layers that a pattern matches."""

    harmless = TRANSFORMERS_NOTES
    refused: ClassVar = ROTATIONS | EORA

    bits: Bits | None = None
    group_size: GroupSize | None = None
    desc_act: bool | None = None
    sym: bool | None = None
    pack_dtype: Literal["int32"] | None = None


class Gptq(Calibrated):
    quant_method = "gptq"
    suffixes: ClassVar = {"qweight": 1, "qzeros": 1, "scales": 1, "g_idx": None}

    bits: Bits
    group_size: GroupSize = -1
    desc_act: bool = False
    sym: bool = True
    checkpoint_format: Literal["gptq", "gptq_v2"] = Field(
        "gptq", validation_alias=AliasChoices("checkpoint_format", "format")
    )
    is_marlin_format: Literal[False] = False
    dynamic: dict[str, DynamicRule | Literal[False] | None] | None = None
    meta: dict[str, Any] | None = None  # A record of how it was made, and by what.

    def scheme_for(self, layer: str) -> Scheme:
        config = self
        if self.dynamic and (rule := self.dynamic.get(self._pattern_for(layer))):
            config = self.model_copy(update=rule.model_dump(exclude_none=True))
        encoding: ZeroEncoding = "field minus one"
        if self.checkpoint_format == "gptq_v2":
            encoding = "exact"
        elif "gptqmodel" in str((self.meta or {}).get("quantizer")) and config.bits != 3:
            encoding = "word minus ones"
        return GptqScheme(config.bits, config.group_size, config.sym, config.desc_act, encoding)

    def lists_as_skipped(self, layer: str) -> bool:
        return self._pattern_for(layer).startswith("-:") or super().lists_as_skipped(layer)

    def _pattern_for(self, layer: str) -> str:
        for pattern in self.dynamic or ():
            if matches(pattern.removeprefix("+:").removeprefix("-:"), layer):
                return pattern
        return ""


@dataclass(frozen=True)
class GptqScheme(IntegerScheme):
    desc_act: bool
    zero_encoding: ZeroEncoding

    optional = ("g_idx",)

    @property
    def required(self) -> tuple[str, ...]:
        return tuple(Gptq.suffixes) if self.desc_act else ("qweight", "qzeros", "scales")

    def read(self, matrix: StoredMatrix) -> QuantizedWeight:
        rows, columns = matrix.rows, matrix.columns
        words = matrix.get("qweight", (self.words(columns), rows), [torch.int32], self.description)
        scales = matrix.scales("scales", (self.groups(columns), rows), self.description)
        codes = self.codes_in(matrix, words, 0, is_transposed=True)
        return self.weight(codes, scales.T, self._zeros(matrix), self.act_order(matrix, "g_idx"))

    def changes_nothing(self, matrix: StoredMatrix, suffix: str) -> bool:
        return self.act_order(matrix, suffix) is None

    def _zeros(self, matrix: StoredMatrix) -> torch.Tensor | None:
        shape = (self.groups(matrix.columns), self.words(matrix.rows))
        words = matrix.get("qzeros", shape, [torch.int32], self.description)
        if self.zero_encoding == "word minus ones":
            words = words + sum(1 << shift for shift in range(0, WORD_BITS, self.bits))
        zeros = unpack_fields(words, self.bits, 1, matrix.rows).T
        if self.zero_encoding == "field minus one":
            zeros = (zeros + 1) & (1 << self.bits) - 1
        lowest, highest = map(int, zeros.aminmax())
        if not self.symmetric or lowest != highest:
            return zeros
        # Writers store the midpoint itself or one less, whichever version they name.
        if lowest - self.midpoint not in (0, -1 if self.zero_encoding == "exact" else 1):
            raise matrix.error(
                "qzeros",
                f"decodes to {lowest}, but a symmetric weight's zero point is {self.midpoint}",
                "Check sym and checkpoint_format (gptq or gptq_v2) in the quantization config.",
            )
        return None
