"""A `QuantizedWeight` as the tensors and the config of compressed-tensors."""

import json
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_plugin_lowbit.formats.compressed_tensors import CompressedTensors
from vllm_plugin_lowbit.formats.fp4 import E2M1
from vllm_plugin_lowbit.weight import FLOAT_DTYPES, Grid, QuantizedWeight

PACKED = "pack-quantized"
# transformers takes experts to be quantized if any layer is. Only under a scheme of FP8 does it let
# those without scales pass, so this group gives it one, and matches no layer.
FOR_FLOAT_EXPERTS = {
    "targets": ["re:no_experts_are_quantized$"],
    "format": "float-quantized",
    "weights": {"type": "float", "num_bits": 8, "symmetric": True, "strategy": "channel"},
}


class Encoded(NamedTuple):
    tensors: dict[str, Tensor]  # By suffix.
    packing: str
    settings: dict[str, Any]  # What a group of the config says under "weights".


def encode(weight: QuantizedWeight, divisor: int) -> Encoded | None:
    """None if the format has no scheme that keeps these values.

    Its groups will divide `divisor`, so that layers of several widths can share a scheme.
    """
    if not weight.scales or weight.minimums or weight.permutation is not None:
        return None
    if weight.table:
        return _fp4(weight) if weight.table == E2M1 else None
    if weight.bits:
        return _integers(weight, weight.bits, divisor)
    return _fp8(weight) if weight.codes.dtype == torch.float8_e4m3fn else None


class ConfigWriter:
    """A layer may have two names, since transformers renames some as it loads them."""

    def __init__(self) -> None:
        self._layers: dict[str, list[str]] = {}  # By their group, as JSON.
        self._ignored: list[str] = []
        self._of_experts: set[str | None] = set()
        self._embeddings: list[dict[str, Any]] = []

    def add(self, names: Collection[str], encoded: Encoded | None, is_expert: bool = False) -> None:
        group = encoded and json.dumps({"format": encoded.packing, "weights": encoded.settings})
        (self._layers.setdefault(group, []) if group else self._ignored).extend(sorted(names))
        self._of_experts |= {group} if is_expert else set()

    def add_embedding(self, names: Collection[str], encoded: Encoded) -> None:
        """It needs a group of its own, since the first group's target is the class `Linear`."""
        group = {"targets": sorted(names), "format": encoded.packing, "weights": encoded.settings}
        self._embeddings.append(group)

    def config(self, cache_scheme: dict[str, Any] | None) -> dict[str, Any] | None:
        """transformers takes the first group for all experts."""
        ranked = sorted(
            self._layers.items(), key=lambda each: (each[0] not in self._of_experts, -len(each[1]))
        )
        groups = [
            {"targets": names if place else ["Linear"], **json.loads(group)}
            for place, (group, names) in enumerate(ranked)
        ]
        groups += self._embeddings
        if not (groups or cache_scheme):
            return None
        # Only so does transformers read packed zero points, and then only of a single scheme.
        decodes_early = (
            {"dequantize": True} if len(groups) == 1 and _has_packed_zeros(groups[0]) else {}
        )
        groups += [FOR_FLOAT_EXPERTS] if self._of_experts == {None} else []
        packings = {group["format"] for group in groups} or {"dense"}
        return {
            "quant_method": CompressedTensors.quant_method,
            "quantization_status": "compressed",
            "format": packings.pop() if len(packings) == 1 else "mixed-precision",
            "config_groups": {f"group_{place}": group for place, group in enumerate(groups)},
            "ignore": self._ignored,
            **decodes_early,
            **({"kv_cache_scheme": cache_scheme} if cache_scheme else {}),
        }

    def beyond_transformers(self) -> str | None:
        """What transformers 5.25 cannot load of this, though the format allows it."""
        groups, experts = (
            [json.loads(each) for each in keys if each] for keys in (self._layers, self._of_experts)
        )
        if len(self._of_experts) > 1:
            return "experts of several schemes"
        for settings in (group["weights"] for group in experts):
            is_plain = settings["type"] == "int" or settings["strategy"] == "channel"
            if not (is_plain and settings["symmetric"]):
                return "experts with zero points, or with groups of FP8 or FP4"
        is_mixed = len(groups + self._embeddings) > 1 and any(map(_has_packed_zeros, groups))
        return "packed zero points beside another scheme" if is_mixed else None

    def beyond_vllm(self) -> str | None:
        """What vLLM has no scheme for, without lowbit."""
        if len(self._of_experts) > 1:
            return "experts of several schemes"
        for key in self._layers:
            if (group := json.loads(key))["format"] == "float-quantized":
                if key in self._of_experts:
                    return "experts in FP8 with no scheme for their activations"
                if group["weights"]["strategy"] == "group":
                    return "FP8 in groups"
        return None


def _has_packed_zeros(group: dict[str, Any]) -> bool:
    return group["format"] == PACKED and not group["weights"]["symmetric"]


def _integers(weight: QuantizedWeight, own_bits: int, divisor: int) -> Encoded:
    width, settings = _grouping(weight, divisor)
    scales, zero = _by_group(weight.scales, weight, width), weight.zero
    zeros = (
        _by_group([zero], weight, width)
        if isinstance(zero, Grid)
        else torch.full_like(scales, zero, dtype=torch.uint8)
    )
    lowest, highest = map(int, zeros.aminmax())
    bits = 4 if own_bits <= 4 and highest < 16 else 8
    midpoint = 1 << bits - 1
    is_symmetric = not isinstance(zero, Grid) and 0 <= midpoint - lowest <= 2 * midpoint - (
        1 << own_bits
    )
    settings |= {"type": "int", "num_bits": bits, "symmetric": is_symmetric}
    tensors = {
        "weight_packed": _words(weight.codes + (midpoint - lowest) * is_symmetric, bits),
        "weight_scale": scales,
        "weight_shape": torch.tensor(weight.codes.shape),
    } | ({} if is_symmetric else {"weight_zero_point": _words(zeros.T, bits).T})
    return Encoded(tensors, PACKED, settings)


def _fp8(weight: QuantizedWeight) -> Encoded:
    grid, *others = weight.scales
    settings: dict[str, Any]
    is_whole = grid.rows == weight.out_features and grid.columns == weight.in_features
    if grid.rows > 1 and not (others or is_whole or grid.row_start or grid.column_start):
        settings = {"strategy": "block", "block_structure": [grid.rows, grid.columns]}
        scales = grid.values.float()
    else:
        width, settings = _grouping(weight, 0)
        scales = _by_group(weight.scales, weight, width)
    settings |= {"type": "float", "num_bits": 8, "symmetric": True}
    return Encoded({"weight": weight.codes, "weight_scale": scales}, "float-quantized", settings)


def _fp4(weight: QuantizedWeight) -> Encoded | None:
    grid, *whole = weight.scales
    kind = grid.values.dtype, grid.rows, grid.columns, [each.values.numel() for each in whole]
    if weight.in_features % grid.columns:
        return None
    tensors = {"weight_packed": _pairs(weight.codes), "weight_scale": grid.values}
    settings = {"type": "float", "num_bits": 4, "symmetric": True, "group_size": grid.columns}
    if kind == (torch.float8_e4m3fn, 1, 16, [1]):
        tensors["weight_global_scale"] = whole[0].values.float().reciprocal().view(1)
        settings |= {"strategy": "tensor_group", "scale_dtype": str(torch.float8_e4m3fn)}
        return Encoded(tensors, "nvfp4-pack-quantized", settings)
    if kind == (torch.float8_e8m0fnu, 1, 32, []):
        tensors["weight_scale"] = grid.values.view(torch.uint8)
        settings |= {"strategy": "group", "scale_dtype": str(torch.uint8)}
        return Encoded(tensors, "mxfp4-pack-quantized", settings)
    return None


def _grouping(weight: QuantizedWeight, divisor: int) -> tuple[int, dict[str, Any]]:
    """The format allows no short last group, so scales are repeated over groups that do divide."""
    width = math.gcd(divisor, weight.in_features, *(grid.columns for grid in weight.grids))
    if not divisor and all(grid.columns == weight.in_features for grid in weight.grids):
        return width, {"strategy": "channel"}
    return width, {"strategy": "group", "group_size": width}


def _by_group(levels: Sequence[Grid], weight: QuantizedWeight, width: int) -> Tensor:
    rows, columns = torch.arange(weight.out_features), torch.arange(0, weight.in_features, width)
    first, *others = (level.at(rows, columns) for level in levels)
    if not others and first.dtype in (*FLOAT_DTYPES, torch.uint8):
        return first
    return math.prod((each.float() for each in others), start=first.float())


def _pairs(codes: Tensor) -> Tensor:
    return codes[:, ::2] | codes[:, 1::2] << 4


def _words(codes: Tensor, bits: int) -> Tensor:
    padded = torch.nn.functional.pad(codes, (0, -codes.shape[1] % (32 // bits)))
    packed = _pairs(padded) if bits == 4 else padded
    return packed.reshape(-1).view(torch.int32).view(len(codes), -1)
