"""The integer weights of compressed-tensors: packed into words, or one to a byte."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch

from vllm_plugin_lowbit.formats.fields import unpack_fields
from vllm_plugin_lowbit.formats.integers import IntegerScheme
from vllm_plugin_lowbit.formats.stored import StoredMatrix
from vllm_plugin_lowbit.weight import QuantizedWeight


@dataclass(frozen=True)
class CompressedIntegers(IntegerScheme):
    has_act_order: bool
    is_per_tensor: bool

    codes_suffix: ClassVar = "weight_packed"
    # Activations have finer scales of their own, so the stored ones are not used.
    optional = (
        "weight_shape",
        "weight_zero_point",
        "weight_g_idx",
        "input_scale",
        "input_zero_point",
    )

    @property
    def required(self) -> tuple[str, ...]:
        zeros = () if self.symmetric else ("weight_zero_point",)
        order = ("weight_g_idx",) if self.has_act_order else ()
        return (self.codes_suffix, "weight_scale", *zeros, *order)

    def read(self, matrix: StoredMatrix) -> QuantizedWeight:
        matrix = self._by_row(matrix)
        codes, shape = self._codes(matrix), (matrix.rows, self.groups(matrix.columns))
        scales = matrix.scales("weight_scale", shape, self.description)
        self._check_shape(matrix)
        return self.weight(codes, scales, self._zeros(matrix), self._order(matrix))

    def _codes(self, matrix: StoredMatrix) -> torch.Tensor:
        shape = (matrix.rows, self.words(matrix.columns))
        words = matrix.get(self.codes_suffix, shape, [torch.int32], self.description)
        return self.codes_in(matrix, words, 1)

    def changes_nothing(self, matrix: StoredMatrix, suffix: str) -> bool:
        self._check_shape(matrix)
        return self._zeros(self._by_row(matrix)) is None and self._order(matrix) is None

    def _by_row(self, matrix: StoredMatrix) -> StoredMatrix:
        """A scale and a zero point for the whole tensor are read as the same for each row."""
        repeated = {
            suffix: tensor.view(1, 1).repeat(matrix.rows, 1)
            for suffix, tensor in matrix.tensors.items()
            if suffix in ("weight_scale", "weight_zero_point") and tensor.numel() == 1
        }
        return replace(matrix, tensors=matrix.tensors | repeated) if self.is_per_tensor else matrix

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


class UnpackedIntegers(CompressedIntegers):
    """W8A8 and W4A8."""

    codes_suffix = "weight"

    def _codes(self, matrix: StoredMatrix) -> torch.Tensor:
        signed = matrix.get("weight", (matrix.rows, matrix.columns), [torch.int8])
        codes = signed.view(torch.uint8) + self.midpoint
        if int(codes.max()) >> self.bits:
            raise matrix.error("weight", f"holds values that do not fit {self.bits} bits")
        return codes
