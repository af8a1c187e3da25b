"""NVFP4 and MXFP4: e2m1 codes, two to a byte."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from vllm_plugin_lowbit.formats.base import Scheme, noise, sliding
from vllm_plugin_lowbit.formats.fp8 import EXPONENT_DTYPES
from vllm_plugin_lowbit.formats.stored import StoredMatrix
from vllm_plugin_lowbit.weight import Grid, QuantizedWeight, ceil_div

MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1 = MAGNITUDES + tuple(-value for value in MAGNITUDES)


@dataclass(frozen=True)
class Fp4Scheme(Scheme):
    group_size: int
    has_global_scale: bool  # NVFP4 has one, over e4m3 scales. MXFP4's are powers of two.

    codes_suffix: ClassVar = "weight_packed"
    global_suffix: ClassVar = "weight_global_scale"
    global_scale_divides: ClassVar = True
    optional = ("input_global_scale",)  # Activations are never rounded to four bits.

    @property
    def required(self) -> tuple[str, ...]:
        return (self.codes_suffix, "weight_scale", *[self.global_suffix] * self.has_global_scale)

    @property
    def scale_dtypes(self) -> tuple[torch.dtype, ...]:
        return (torch.float8_e4m3fn,) if self.has_global_scale else EXPONENT_DTYPES

    def read(self, matrix: StoredMatrix) -> QuantizedWeight:
        rows, columns = matrix.rows, matrix.columns
        pairs = matrix.get(
            self.codes_suffix, (rows, ceil_div(columns, 2)), [torch.uint8], "of 4 bits"
        )
        shape = (rows, ceil_div(columns, self.group_size))
        scheme = f"in groups of {self.group_size}"
        scales = matrix.scales("weight_scale", shape, scheme, self.scale_dtypes)
        codes = torch.empty((*pairs.shape, 2), dtype=torch.uint8)
        torch.bitwise_and(pairs, 15, out=codes[..., 0])
        torch.bitwise_right_shift(pairs, 4, out=codes[..., 1])
        stored = matrix.scalar(self.global_suffix) if self.has_global_scale else 1.0
        factor = 1 / stored if self.global_scale_divides else stored
        return self._weight(codes.flatten(1)[:, :columns], scales, factor)

    def changes_nothing(self, matrix: StoredMatrix, suffix: str) -> bool:
        return True

    def dummy(self, rows: int, columns: int) -> QuantizedWeight:
        codes = sliding((noise(rows + columns) * 100).long().remainder(16).byte(), rows)
        shape = (rows, ceil_div(columns, self.group_size))
        scales = torch.full(shape, columns**-0.5 / 3, dtype=torch.float32)
        return self._weight(codes, scales.to(self.scale_dtypes[0]), 1.0)

    def _weight(self, codes: torch.Tensor, scales: torch.Tensor, factor: float) -> QuantizedWeight:
        levels = [Grid(scales, 1, self.group_size)]
        if self.has_global_scale:
            levels.append(Grid(torch.tensor([[factor]], dtype=torch.float32), *codes.shape))
        return QuantizedWeight(codes, 4, E2M1, tuple(levels))
