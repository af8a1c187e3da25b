"""The integer weights of compressed-tensors, in its `pack-quantized` form."""

from dataclasses import dataclass

import torch

from vllm_plugin_lowbit.formats.integers import IntegerScheme, unpack_fields
from vllm_plugin_lowbit.formats.stored import StoredMatrix
from vllm_plugin_lowbit.weight import QuantizedWeight


@dataclass(frozen=True)
class CompressedIntegers(IntegerScheme):
    has_act_order: bool

    optional = ("weight_shape", "weight_zero_point", "weight_g_idx")

    @property
    def required(self) -> tuple[str, ...]:
        zeros = () if self.symmetric else ("weight_zero_point",)
        order = ("weight_g_idx",) if self.has_act_order else ()
        return ("weight_packed", "weight_scale", *zeros, *order)

    def read(self, matrix: StoredMatrix) -> QuantizedWeight:
        rows, columns = matrix.rows, matrix.columns
        shape = (rows, self.words(columns))
        words = matrix.get("weight_packed", shape, [torch.int32], self.description)
        scales = matrix.scales("weight_scale", (rows, self.groups(columns)), self.description)
        self._check_shape(matrix)
        codes = unpack_fields(words, self.bits, 1, columns)
        return self.weight(codes, scales, self._zeros(matrix), self._order(matrix))

    def changes_nothing(self, matrix: StoredMatrix, suffix: str) -> bool:
        self._check_shape(matrix)
        return self._zeros(matrix) is None and self._order(matrix) is None

    def _check_shape(self, matrix: StoredMatrix) -> None:
        if "weight_shape" in matrix.tensors:
            shape = matrix.get("weight_shape", [2], (torch.int32, torch.int64)).tolist()
            if shape != (expected := [matrix.rows, matrix.columns]):
                raise matrix.error("weight_shape", f"is {shape}, but the model needs {expected}")

    def _order(self, matrix: StoredMatrix) -> torch.Tensor | None:
        groups = matrix.tensors.get("weight_g_idx")
        if not self.has_act_order and groups is not None and (groups == -1).all():
            return None  # How older releases say that there is no order.
        return self.act_order(matrix, "weight_g_idx")

    def _zeros(self, matrix: StoredMatrix) -> torch.Tensor | None:
        suffix = "weight_zero_point"
        if suffix not in matrix.tensors:
            return None
        groups = self.groups(matrix.columns)
        if matrix.tensors[suffix].dtype == torch.int8:  # Older releases leave them unpacked.
            signed = matrix.get(suffix, (matrix.rows, groups), [torch.int8], self.description)
            zeros = signed.view(torch.uint8) + self.midpoint
        else:
            shape = (self.words(matrix.rows), groups)
            words = matrix.get(suffix, shape, [torch.int32], self.description)
            zeros = unpack_fields(words, self.bits, 0, matrix.rows)
        if not self.symmetric:
            return zeros
        if (zeros != self.midpoint).any():
            raise matrix.error(suffix, "is not zero, but the config says symmetric")
        return None
