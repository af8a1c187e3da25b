"""Makes this process take CPU tensors for a GPU's."""

import contextlib
import functools
import os
import warnings
from unittest import mock

import torch

from tests.support.gpus import pretend
from vllm_plugin_lowbit.kernels import backends

HOST = {}


@functools.cache
def install():
    """Lasts as long as its result, which the cache keeps."""
    from tests.emulator import interpreter
    from vllm_plugin_lowbit.kernels.gpu import backend, device, operators

    interpreter.mend()
    interpreter.skip_idle_work()
    _keep_the_hosts_kernels()
    device.LIBRARY = os.environ["LOWBIT_EMULATOR"]
    hopper = pretend(90)
    if "LOWBIT_REHEARSAL" not in os.environ:  # That pretends a GPU of its own.
        hopper.__enter__()
    backends.backend_for = lambda device: backend
    torch._scaled_mm = scaled_mm
    torch.library.impl("aten::mm.dtype", "CPU", wide_mm)
    with warnings.catch_warnings(action="ignore"):  # It replaces the CPU's kernels, if they loaded.
        return hopper, operators.implement("CPU")


def _keep_the_hosts_kernels():
    with contextlib.suppress(ImportError):  # A GPU's machine need not have the CPU's library.
        HOST["backend"] = backends.backend_for("cpu")
        HOST["moe"] = torch.library.get_kernel("lowbit::moe", "CPU")


@contextlib.contextmanager
def on_the_host():
    """The emulated GPU's tensors are on the CPU too, so code that means the host must say so."""

    def moe(*arguments):
        return HOST["moe"].call_boxed(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *arguments)

    with (
        mock.patch.object(backends, "backend_for", return_value=HOST["backend"]),
        mock.patch.object(torch.ops.lowbit.moe, "default", moe),
    ):
        yield


def scaled_mm(a, b, scale_a, scale_b, out_dtype):
    """torch's CPU kernel takes what its CUDA kernel refuses, so this adds the latter's rules."""
    assert a.dtype == b.dtype == torch.float8_e4m3fn
    assert out_dtype in (torch.float16, torch.bfloat16)
    assert a.stride(1) == b.stride(0) == 1
    assert b.shape[0] % 16 == b.shape[1] % 16 == 0
    assert (scale_a.shape, scale_b.shape) == ((a.shape[0], 1), (1, b.shape[1]))
    assert all(s.is_contiguous() and s.dtype == torch.float32 for s in (scale_a, scale_b))
    return (a.float() @ b.float() * scale_a * scale_b).to(out_dtype)


def wide_mm(a, b, out_dtype):
    """Only CUDA has it."""
    assert (a.dtype, a.itemsize, out_dtype) == (b.dtype, 2, torch.float32)
    return a.float() @ b.float()
