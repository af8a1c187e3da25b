"""The backend for each kind of device. One loads on first use, and neither needs the other."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

import torch

from vllm_plugin_lowbit import host
from vllm_plugin_lowbit.kernels.operators import ExpertLayer, PackedExperts
from vllm_plugin_lowbit.weight import QuantizedWeight

L = TypeVar("L")
Packed = tuple[torch.Tensor, L]


class Backend(Protocol[L]):
    """A module that packs weights in its own layout `L`. Importing it implements the operators."""

    def describe(self, device: torch.device) -> str: ...
    def concatenate(self, pieces: Sequence[torch.Tensor]) -> torch.Tensor: ...
    def pack(self, weight: QuantizedWeight, device: torch.device) -> Packed[L]: ...
    def can_append(self, first: Packed[L], second: Packed[L]) -> bool: ...
    def append(self, parts: Sequence[Packed[L]]) -> Packed[L]: ...
    def parse_layouts(self, fields: Sequence[int]) -> list[L]: ...
    def check_dense(self, weight: Packed[L], dtype: torch.dtype, quantize: bool) -> set[str]: ...
    def check_experts(
        self, stack: PackedExperts, dtype: torch.dtype, quantize: bool
    ) -> set[str]: ...
    def check_lookup(self, weight: Packed[L], dtype: torch.dtype) -> None: ...
    def check_mixture(self, layer: ExpertLayer, chosen: int, dtype: torch.dtype) -> None: ...


def device_or_default(device: torch.device | str | None = None) -> torch.device:
    return torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))


def backend_for(device: torch.device | str) -> Backend[Any]:
    kind = torch.device(device).type
    if kind == "cpu":
        from vllm_plugin_lowbit.kernels.cpu import backend as cpu

        return cpu
    if kind == "cuda" and torch.version.hip is None:
        from vllm_plugin_lowbit.kernels.gpu import backend as gpu

        return gpu
    name = "ROCm" if kind == "cuda" else kind
    raise NotImplementedError(
        f"lowbit has kernels for CPUs and NVIDIA GPUs, and none for {name!r}."
    )


def free_bytes(device: torch.device) -> int:
    return host.free_memory() if device.type == "cpu" else torch.cuda.mem_get_info()[0]
