"""A weight in the layout of one device."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

import vllm_plugin_lowbit.kernels.fakes  # noqa: F401
from vllm_plugin_lowbit.kernels.cpu import packing
from vllm_plugin_lowbit.kernels.cpu.layout import Layout
from vllm_plugin_lowbit.weight import QuantizedWeight


class PackedWeight(NamedTuple):
    """Bytes, so that no `.to(dtype)` can round the scales. Its layout is private."""

    data: torch.Tensor
    layout: Layout

    @property
    def out_features(self) -> int:
        return self.layout.rows

    @property
    def in_features(self) -> int:
        return self.layout.inputs


def require_backend(device: torch.device | str) -> None:
    if (kind := torch.device(device).type) != "cpu":
        raise NotImplementedError(f"lowbit has kernels for CPUs only, and none for {kind!r}.")


def pack(weight: QuantizedWeight, device: torch.device | str | None = None) -> PackedWeight:
    """Repacks `weight` without loss for `device`, by default the one that its codes are on."""
    require_backend(device or weight.codes.device)
    return PackedWeight(*packing.pack(weight))


def join(parts: Sequence[PackedWeight]) -> list[PackedWeight]:
    """Merges the neighbours that share a layout, so that one call multiplies them."""
    runs: list[list[PackedWeight]] = []
    for part in parts:
        if runs and packing.can_append(runs[-1][-1], part):
            runs[-1].append(part)
        else:
            runs.append([part])
    return [PackedWeight(*packing.append(run)) if len(run) > 1 else run[0] for run in runs]
