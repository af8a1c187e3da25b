"""Makes this process take CPU tensors for a GPU's."""

import functools
import os
import warnings

import torch

from tests.support.gpus import pretend
from vllm_plugin_lowbit.kernels import backends


@functools.cache
def install():
    """Lasts as long as its result, which the cache keeps."""
    from tests.emulator import interpreter
    from vllm_plugin_lowbit.kernels.gpu import backend, device, operators

    interpreter.mend()
    device.LIBRARY = os.environ["LOWBIT_EMULATOR"]
    hopper = pretend(90)
    hopper.__enter__()
    backends.backend_for = lambda device: backend
    torch._scaled_mm = scaled_mm
    with warnings.catch_warnings(action="ignore"):  # It replaces the CPU's kernels, if they loaded.
        return hopper, operators.implement("CPU")


def scaled_mm(a, b, scale_a, scale_b, out_dtype):
    """torch's CPU kernel takes what its CUDA kernel refuses, so this adds the latter's rules."""
    assert a.dtype == b.dtype == torch.float8_e4m3fn
    assert out_dtype in (torch.float16, torch.bfloat16)
    assert a.stride(1) == b.stride(0) == 1
    assert b.shape[0] % 16 == b.shape[1] % 16 == 0
    assert (scale_a.shape, scale_b.shape) == ((a.shape[0], 1), (1, b.shape[1]))
    assert all(s.is_contiguous() and s.dtype == torch.float32 for s in (scale_a, scale_b))
    return (a.float() @ b.float() * scale_a * scale_b).to(out_dtype)
