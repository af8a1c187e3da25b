"""Apple's MLX: fields packed into uint32 words, with a scale and a minimum for each group."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, get_args

import torch

from vllm_plugin_lowbit.formats.base import Format, HfConfig, Scheme, Tensors
from vllm_plugin_lowbit.formats.fields import WORD_BITS, unpack_fields
from vllm_plugin_lowbit.formats.fp4 import E2M1
from vllm_plugin_lowbit.formats.integers import IntegerScheme
from vllm_plugin_lowbit.formats.mlx_models import as_in_transformers
from vllm_plugin_lowbit.formats.settings import Settings
from vllm_plugin_lowbit.formats.stored import StoredMatrix
from vllm_plugin_lowbit.weight import Grid, QuantizedWeight

Bits = Literal[2, 3, 4, 5, 6, 8]
Mode = Literal["affine", "mxfp4", "nvfp4", "mxfp8"]
Group = Literal[16, 32, 64, 128]
# The modes whose scales are bytes, by their bits and group size, and the type of those bytes.
BYTE_SCALES = {
    (4, 32): torch.float8_e8m0fnu,
    (8, 32): torch.float8_e8m0fnu,
    (4, 16): torch.float8_e4m3fn,
}


@dataclass(frozen=True)
class MlxScheme(IntegerScheme):
    """Reads the bits and the group size off the shapes, as MLX does. No group is ever ragged."""

    is_affine: bool

    @property
    def required(self) -> tuple[str, ...]:
        return ("weight", "scales", "biases") if self.is_affine else ("weight", "scales")

    def read(self, matrix: StoredMatrix) -> QuantizedWeight:
        rows, columns = matrix.rows, matrix.columns
        bits = _explaining(matrix, "weight", {b: columns * b / WORD_BITS for b in get_args(Bits)})
        group = _explaining(matrix, "scales", {size: columns / size for size in get_args(Group)})
        words = matrix.get("weight", (rows, columns * bits // WORD_BITS), [torch.uint32])
        codes = unpack_fields(words.view(torch.int32), bits, 1, columns)
        shape = (rows, columns // group)
        if self.is_affine:
            scales, minimums = (Grid(matrix.scales(s, shape), 1, group) for s in self.required[1:])
            return QuantizedWeight(codes, bits, scales=(scales,), minimums=(minimums,))
        if (bits, group) not in BYTE_SCALES:
            raise matrix.error("scales", f"is bytes, which no mode has for {bits} bits by {group}")
        stored = matrix.get("scales", shape, [torch.uint8]).view(BYTE_SCALES[bits, group])
        scales = Grid(matrix.finite("scales", stored), 1, group)
        if bits == 4:
            return QuantizedWeight(codes, 4, E2M1, (scales,))
        return QuantizedWeight(codes.view(torch.float8_e4m3fn), scales=(scales,))

    def dummy(self, rows: int, columns: int) -> QuantizedWeight:
        weight = super().dummy(rows, columns)
        minimums = replace(weight.scales[0], values=weight.scales[0].values * -self.midpoint)
        return replace(weight, zero=0, minimums=(minimums,)) if self.is_affine else weight


def _explaining(matrix: StoredMatrix, suffix: str, widths: Mapping[int, float]) -> int:
    """The setting under which a row of the tensor is as wide as it is."""
    shape = list(matrix.tensors[suffix].shape)
    for setting, width in widths.items():
        if shape == [matrix.rows, width]:
            return setting
    needed = " or ".join(str(int(width)) for width in widths.values() if width.is_integer())
    weight = f"a [{matrix.rows}, {matrix.columns}] weight"
    raise matrix.error(suffix, f"has shape {shape}, but {weight} needs [{matrix.rows}, {needed}]")


class LayerSettings(Settings):
    refused: ClassVar = {"global_scale": "a second scale for each expert in this format"}

    bits: Bits = 4
    group_size: Group = 64
    mode: Mode = "affine"


class Mlx(Format, LayerSettings):
    quant_method = "mlx"
    suffixes: ClassVar = {"scales": 0, "biases": 0}
    packs_embeddings: ClassVar = True
    may_lack_towers: ClassVar = True

    layers: dict[str, LayerSettings | bool] = {}  # noqa: RUF012 (pydantic copies it)

    @classmethod
    def flattened(cls, config: Mapping[str, Any]) -> Mapping[str, Any]:
        """MLX puts each layer that has settings of its own beside the common ones."""
        layers = {
            key: value
            for key, value in config.items()
            if isinstance(value, Mapping | bool) and ("." in key or key == "lm_head")
        }
        return {key: config[key] for key in config if key not in layers} | {"layers": layers}

    def scheme_for(self, layer: str) -> MlxScheme:
        listed = self.layers.get(layer)
        own = listed if isinstance(listed, LayerSettings) else self
        return MlxScheme(own.bits, own.group_size, symmetric=True, is_affine=own.mode == "affine")

    def scheme_of(self, matrix: StoredMatrix) -> Scheme:
        if not isinstance(scheme := super().scheme_of(matrix), MlxScheme):
            return scheme
        scales = matrix.tensors.get("scales")
        return replace(scheme, is_affine=scales is None or scales.dtype != torch.uint8)

    def lists_as_skipped(self, layer: str) -> bool:
        return self.layers.get(layer) is False

    def standardized(self, tensors: Tensors, model_config: HfConfig) -> Tensors:
        return as_in_transformers(tensors, model_config, self)
