"""FP8 weights with a scale for each tensor, row or block, and the config `quant_method: fp8`."""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import torch
from pydantic import PositiveInt

from vllm_plugin_lowbit.formats.base import Format, Scheme, noise, sliding
from vllm_plugin_lowbit.formats.settings import (
    AUTO_ROUND_NOTES,
    ROTATIONS,
    TWO_LEVELS,
    Settings,
    is_listed,
)
from vllm_plugin_lowbit.formats.stored import StoredMatrix
from vllm_plugin_lowbit.weight import FLOAT_DTYPES, Grid, QuantizedWeight, ceil_div

CODE_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
EXPONENT_DTYPES = (torch.float8_e8m0fnu, torch.uint8)


@dataclass(frozen=True)
class Fp8Scheme(Scheme):
    block: tuple[int, int] | Literal["tensor", "channel", "tensor or channel"]
    is_static: bool
    scale_suffix: str = "weight_scale"
    input_suffix: str = "input_scale"

    @property
    def required(self) -> tuple[str, ...]:
        return ("weight", self.scale_suffix, *([self.input_suffix] if self.is_static else []))

    def read(self, matrix: StoredMatrix) -> QuantizedWeight:
        codes = matrix.get("weight", (matrix.rows, matrix.columns), CODE_DTYPES)
        input_scale = matrix.scalar(self.input_suffix) if self.is_static else None
        return QuantizedWeight(codes, scales=(self._scales(matrix),), input_scale=input_scale)

    def dummy(self, rows: int, columns: int) -> QuantizedWeight:
        height, width = self._block_size(rows, columns)
        shape = (ceil_div(rows, height), ceil_div(columns, width))
        scales = Grid(torch.full(shape, columns**-0.5, dtype=torch.float32), height, width)
        codes = sliding(noise(rows + columns).to(CODE_DTYPES[0]), rows)
        return QuantizedWeight(codes, scales=(scales,), input_scale=1.0 if self.is_static else None)

    def _block_size(self, rows: int, columns: int) -> tuple[int, int]:
        if isinstance(self.block, tuple):
            return self.block
        return (1 if self.block == "channel" else rows), columns

    def _scales(self, matrix: StoredMatrix) -> Grid:
        """The block size comes from the config, never from dividing shapes."""
        stored = matrix.tensors[self.scale_suffix]
        if self.block == "tensor or channel":
            is_single = stored.numel() == 1
            return replace(self, block="tensor" if is_single else "channel")._scales(matrix)
        height, width = self._block_size(matrix.rows, matrix.columns)
        shape = (ceil_div(matrix.rows, height), ceil_div(matrix.columns, width))
        if isinstance(self.block, tuple):
            scheme = f"in {height}x{width} blocks"
        else:
            scheme = f"with a scale per {self.block}"
            if stored.dim() < 2 and stored.numel() == shape[0]:
                matrix = replace(matrix, tensors={self.scale_suffix: stored.reshape(shape)})
        dtypes = FLOAT_DTYPES + EXPONENT_DTYPES
        return Grid(matrix.scales(self.scale_suffix, shape, scheme, dtypes), height, width)


class LayerNotes(Settings):
    """AutoRound lists the layers that it left alone, which their tensors show as well."""

    harmless = f"{AUTO_ROUND_NOTES} bits group_size sym"
    refused: ClassVar = ROTATIONS | TWO_LEVELS


class Fp8(Format, LayerNotes):
    quant_method = "fp8"
    suffixes: ClassVar = {
        "weight_scale": 0,
        "weight_scale_inv": 0,
        "input_scale": None,
        "activation_scale": None,
    }
    # The tensors show which layers are quantized, and whether by tensor or by channel.
    harmless = """
        dequantize modules_to_convert packing_format kv_cache_scheme weight_per_tensor
        act_per_tensor
    """

    expert_dtype: Literal["fp8"] | None = None
    extra_config: dict[str, LayerNotes] | None = None
    activation_scheme: Literal["dynamic", "static"] = "dynamic"
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None
    fmt: Literal["e4m3", "e5m2", "float8_e4m3fn", "float8_e5m2"] | None = None
    scale_fmt: Literal["ue8m0", "float"] | None = None
    ignored_layers: list[str] | None = None
    modules_to_not_convert: list[str] | None = None

    def scheme_for(self, layer: str) -> Fp8Scheme:
        is_static = self.activation_scheme == "static"
        if self.weight_block_size is None:
            return Fp8Scheme("tensor or channel", is_static)
        return Fp8Scheme(self.weight_block_size, is_static, "weight_scale_inv")

    def scheme_of(self, matrix: StoredMatrix) -> Scheme:
        """Writers differ in their names for the two scales. Either one multiplies."""
        if not isinstance(scheme := super().scheme_of(matrix), Fp8Scheme):
            return scheme
        for suffix in matrix.tensors:
            if suffix.startswith("weight_scale"):
                scheme = replace(scheme, scale_suffix=suffix)
            elif suffix != "weight":
                scheme = replace(scheme, input_suffix=suffix)
        return scheme

    def lists_as_skipped(self, layer: str) -> bool:
        return is_listed(layer, self.ignored_layers or self.modules_to_not_convert)
