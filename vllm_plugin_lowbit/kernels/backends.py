"""The backend for each kind of device. One loads on first use, and neither needs the other."""

from types import ModuleType

import torch

import vllm_plugin_lowbit.kernels.operators  # noqa: F401


def device_or_default(device: torch.device | str | None = None) -> torch.device:
    return torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))


def backend_for(device: torch.device | str) -> ModuleType:
    """A module with the names that `kernels.cpu.backend` lists."""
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
