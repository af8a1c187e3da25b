"""Round-to-nearest quantization, for checkpoints that are not quantized."""

from collections.abc import Callable
from dataclasses import replace

import torch

from vllm_plugin_lowbit.threads import in_parallel
from vllm_plugin_lowbit.weight import Grid, QuantizedWeight, ceil_div

ELEMENTS_PER_PASS = 1 << 18  # No float copy of a whole matrix is ever made.
SCALE_DTYPE = torch.bfloat16  # Has the range of any weight. Codes are fitted to the rounded scale.
SMALLEST_SCALE = torch.finfo(torch.float32).tiny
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


def _asymmetric_int4(groups: torch.Tensor) -> Rounded:
    low, high = groups.aminmax(dim=2, keepdim=True)
    low, high = low.clamp(max=0), high.clamp(min=0)
    scales = (high / 15 - low / 15).clamp(min=SMALLEST_SCALE).to(SCALE_DTYPE)
    zeros = (-low / scales).round().clamp(0, 15)
    return ((groups / scales).round() + zeros).clamp(0, 15).byte(), scales, zeros.byte()


def _e4m3(groups: torch.Tensor) -> Rounded:
    largest = torch.finfo(torch.float8_e4m3fn).max
    scales = _symmetric_scales(groups, largest)
    return (groups / scales).clamp(-largest, largest).to(torch.float8_e4m3fn), scales


# The bits of an integer code, the group size and the rounding.
SCHEMES: dict[str, tuple[int | None, int, Callable[[torch.Tensor], Rounded]]] = {
    "int8": (8, 128, _symmetric_int8),
    "int4": (4, 32, _asymmetric_int4),
    "fp8": (None, 128, _e4m3),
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


def rounded(weight: QuantizedWeight, scheme: str) -> QuantizedWeight:
    return weight if scheme == "keep" else round_to_nearest(weight.codes, scheme)


def with_own_groups(weight: QuantizedWeight) -> QuantizedWeight:
    """Restores our own groups, if an export had to repeat their scales over smaller ones.

    Kernels round activations in the weight's groups, so only then are the results the same.
    """
    fine = weight.scales[0].columns
    group = next((size for bits, size, _ in SCHEMES.values() if bits == weight.bits), fine)
    if fine == group or group % fine or weight.permutation is not None:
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


def round_to_nearest(weight: torch.Tensor, scheme: str) -> QuantizedWeight:
    bits, group, round_groups = SCHEMES[scheme]
    rows, columns = weight.shape
    codes = torch.empty(rows, columns, dtype=torch.uint8 if bits else torch.float8_e4m3fn)
    per_pass = ceil_div(ELEMENTS_PER_PASS, columns)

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
