"""A weight in the layout of one device: making it, and trying its kernels."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from vllm_plugin_lowbit.kernels import backends
from vllm_plugin_lowbit.kernels.operators import PackedExperts, shape_of
from vllm_plugin_lowbit.options import Activations, may_quantize
from vllm_plugin_lowbit.weight import FLOAT_DTYPES, QuantizedWeight


class PackedWeight(NamedTuple):
    """Bytes, so that no `.to(dtype)` can round the scales. Its layout is private."""

    data: torch.Tensor
    layout: tuple[int, ...]

    @property
    def out_features(self) -> int:
        return shape_of(self.layout)[0]

    @property
    def in_features(self) -> int:
        return shape_of(self.layout)[1]


def pack(weight: QuantizedWeight, device: torch.device | str | None = None) -> PackedWeight:
    """Repacks `weight` without loss for `device`, by default the one that its codes are on."""
    device = torch.device(device or weight.codes.device)
    backend = backends.backend_for(device)
    with torch.device("cpu"):  # Whatever the default is, layouts are worked out on the host.
        return PackedWeight(*backend.pack(weight.to("cpu"), device))


def prepare(weight: QuantizedWeight, device: torch.device) -> PackedWeight:
    """As `pack`, but only `join` and `stack` take the result. A CPU then writes it just once."""
    # Codes that a reader has unpacked would take far more memory while they wait.
    can_wait = weight.codes.dtype in FLOAT_DTYPES or not torch.is_tensor(weight.codes)
    if can_wait and (prepare_later := getattr(backends.backend_for(device), "prepare", None)):
        with torch.device("cpu"):
            return PackedWeight(*prepare_later(weight))
    return pack(weight, device)


def join(parts: Sequence[PackedWeight]) -> list[PackedWeight]:
    """Merges the neighbours that share a layout, so that one call multiplies them."""
    backend = backends.backend_for(parts[0].data.device)
    runs: list[list[PackedWeight]] = []
    for part in parts:
        if runs and backend.can_append(runs[-1][-1], part):
            runs[-1].append(part)
        else:
            runs.append([part])
    is_done = [len(run) == 1 and torch.is_tensor(run[0].data) for run in runs]
    return [
        run[0] if done else PackedWeight(*backend.append(run))
        for run, done in zip(runs, is_done, strict=True)
    ]


def self_check(
    weight: PackedWeight | PackedExperts, dtype: torch.dtype, *, activations: Activations = "auto"
) -> set[str]:
    """Returns the names of the kernels that will multiply `weight` and inputs of `dtype`.

    On a GPU, each is first compared with the dequantized product, once for each layout. One that
    fails is logged and never used for that layout again. If none is left, this raises.
    """
    backend = backends.backend_for(weight.data.device)
    with torch.device("cpu"):
        if isinstance(weight, PackedExperts):
            return backend.check_experts(weight, dtype, may_quantize(activations))
        return backend.check_dense(weight, dtype, may_quantize(activations))
