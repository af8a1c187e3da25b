"""Quantization with no calibration data, for checkpoints that are not quantized."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from vllm_plugin_lowbit.threads import in_parallel
from vllm_plugin_lowbit.weight import Grid, QuantizedWeight, ceil_div

ELEMENTS_PER_PASS = 1 << 18  # No float copy of a whole matrix is ever made.
SCALE_DTYPE = torch.bfloat16  # Has the range of any weight. Codes are fitted to the rounded scale.
SMALLEST_SCALE = torch.finfo(torch.float32).tiny
MOST_IMPORTANCE = 100
# Errors in these few weights cost the most accuracy, so they are never rounded on load.
NEVER_ROUNDED = {"lm_head", "embed_out", "gate", "shared_expert_gate", "score", "classifier"}
NEVER_ROUNDED |= {"weights_proj", "in_proj_a", "in_proj_b", "in_proj_ba"}
# These are rounded to int8 at most: 4 bits cost SmolVLM's tower fifty times as much.
TOWERS = {"visual", "vision_tower", "vision_embedder", "embed_vision", "audio_tower", "embed_audio"}
TOWERS |= {"vision_model", "vision_encoder", "vpm", "multi_modal_projector", "connector"}

# Each takes [rows, groups, group size], and returns the codes, the scales and any zero points.
Rounded = tuple[torch.Tensor, ...]


def _symmetric_scales(groups: torch.Tensor, largest: float) -> torch.Tensor:
    return (groups.abs().amax(2, keepdim=True) / largest).clamp(min=SMALLEST_SCALE).to(SCALE_DTYPE)


def _symmetric_int8(groups: torch.Tensor) -> Rounded:
    scales = _symmetric_scales(groups, 127)
    return ((groups / scales).round().clamp(-127, 127) + 128).byte(), scales


def _asymmetric_int4(groups: torch.Tensor, importance: torch.Tensor | None = None) -> Rounded:
    from vllm_plugin_lowbit.kernels.cpu import library  # noqa: F401  (it has the operator)

    scales = groups.new_empty(*groups.shape[:2], 1)
    zeros = torch.empty_like(scales, dtype=torch.uint8)
    importance = groups.new_ones(groups.shape[1:]) if importance is None else importance
    torch.ops.lowbit.search_int4_(scales, zeros, groups.contiguous(), importance)
    scales = scales.clamp(min=SMALLEST_SCALE).to(SCALE_DTYPE)
    return (groups / scales).round_().add_(zeros).clamp_(0, 15).byte(), scales, zeros


def _importance_of_columns(weight: torch.Tensor, per_pass: int) -> torch.Tensor:
    """What an error in each column counts, as far as the weights tell.

    A few of a model's channels carry huge values. Training makes their columns either unusually
    small, to mute them, or unusually large, to rely on them.
    """

    def squares_in(rows: torch.Tensor) -> torch.Tensor:
        return torch.stack([part.double().square().sum(0) for part in rows.split(per_pass)]).sum(0)

    power = torch.stack(in_parallel(squares_in, weight.split(16 * per_pass))).sum(0)
    power += torch.finfo(torch.float64).tiny
    share, chance = power / power.median(), (2 / len(weight)) ** 0.5
    unusual = torch.maximum((1 / share - chance).clamp(min=1).square(), share - chance)
    # With few bits, it does not depend on the order in which the rows were added up.
    return unusual.square().clamp(max=MOST_IMPORTANCE).bfloat16().float()


def _e4m3(groups: torch.Tensor) -> Rounded:
    largest = torch.finfo(torch.float8_e4m3fn).max
    scales = _symmetric_scales(groups, largest)
    return (groups / scales).clamp(-largest, largest).to(torch.float8_e4m3fn), scales


# The bits of an integer code, the group size (None for a whole row) and the rounding.
SCHEMES: dict[str, tuple[int | None, int | None, Callable[..., Rounded]]] = {
    "int8": (8, 128, _symmetric_int8),
    "int4": (4, 32, _asymmetric_int4),
    "fp8": (None, None, _e4m3),
}


def is_in_tower(name: str) -> bool:
    return not TOWERS.isdisjoint(name.split("."))


def is_router(layer: str) -> bool:
    """Or a gate like one. They are small, and models read their `weight` as floats."""
    return layer.endswith((".gate", ".shared_expert_gate", ".router", ".router.proj"))


def is_ordinary(layer: str) -> bool:
    """Whether a linear layer is of the kind that gets quantized."""
    parts = layer.split(".")
    return parts[-1] not in NEVER_ROUNDED and "router" not in parts and not is_in_tower(layer)


def rounded(weight: QuantizedWeight, scheme: str, is_whole: bool = True) -> QuantizedWeight:
    """A few rows of a matrix say too little of its columns."""
    return weight if scheme == "keep" else round_to_nearest(weight.codes, scheme, is_whole)


def with_own_groups(weight: QuantizedWeight) -> QuantizedWeight:
    """Restores our own groups, if an export had to repeat their scales over smaller ones.

    Kernels round activations in the weight's groups, so only then are the results the same.
    """
    fine = weight.scales[0].columns
    group = next((size for bits, size, _ in SCHEMES.values() if bits == weight.bits), fine)
    if not group or fine == group or group % fine or weight.permutation is not None:
        return weight
    repeats, coarse = group // fine, []
    for grid in weight.grids:
        values = grid.values[:, ::repeats]
        again = values.repeat_interleave(repeats, 1)[:, : grid.values.shape[1]]
        if grid.rows != 1 or not torch.equal(again, grid.values):
            return weight
        coarse.append(Grid(values, 1, group))
    zero = coarse[1] if isinstance(weight.zero, Grid) else weight.zero
    return replace(weight, scales=(coarse[0],), zero=zero)


def round_to_nearest(weight: torch.Tensor, scheme: str, is_whole: bool = True) -> QuantizedWeight:
    bits, size, round_groups = SCHEMES[scheme]
    rows, columns = weight.shape
    group = size or columns
    codes = torch.empty(rows, columns, dtype=torch.uint8 if bits else torch.float8_e4m3fn)
    per_pass = ceil_div(ELEMENTS_PER_PASS, columns)
    if round_groups is _asymmetric_int4 and is_whole:
        importance = _importance_of_columns(weight, per_pass)
        padded = torch.nn.functional.pad(importance, (0, -columns % group))
        round_groups = partial(round_groups, importance=padded)

    def round_rows(source: torch.Tensor, target: torch.Tensor) -> list[torch.Tensor]:
        padded = torch.nn.functional.pad(source.float(), (0, -columns % group))
        grouped, *grids = round_groups(padded.unflatten(1, (-1, group)))
        target.copy_(grouped.flatten(1)[:, :columns])
        return grids

    passes = in_parallel(round_rows, weight.split(per_pass), codes.split(per_pass))
    scales, *zeros = (
        Grid(torch.cat(parts)[..., 0], 1, group) for parts in zip(*passes, strict=True)
    )
    midpoint = 1 << bits - 1 if bits else 0
    return QuantizedWeight(codes, bits, scales=(scales,), zero=zeros[0] if zeros else midpoint)
