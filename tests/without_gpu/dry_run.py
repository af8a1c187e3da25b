"""The GPU backend on fake CUDA tensors, which raise if the host asks for a value.

Each Triton launch is compiled for the pretended GPU instead of being run.
"""

import contextlib
import types
from unittest import mock

import torch
import triton
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from tests.support.gpus import pretend
from vllm_plugin_lowbit import kernels
from vllm_plugin_lowbit.kernels.gpu import backend, device, operators, packing

GPU = torch.device("cuda", 0)


class ThroughBackend(TorchDispatchMode):
    """Runs our operators' GPU code in place of their fakes, and compares the two."""

    def __init__(self, calls):
        super().__init__()
        self.calls = calls

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        promised, name = function(*args, **kwargs or {}), function._opname
        self.calls.append(name)
        if function.namespace == "lowbit" and name in operators.OPERATORS:
            with self:
                out = operators.OPERATORS[name](*args)
            assert describe(out) == describe(promised)
        return promised


def describe(tensor):
    return (
        tensor.shape,
        tensor.dtype,
        tensor.device,
        tensor.is_contiguous(),
        tensor.storage_offset(),
    )


def pack_on_the_host(weight):
    """Real bytes in the GPU's layout, for `on_gpu`."""
    return kernels.PackedWeight(*backend.pack(weight, torch.device("cpu")))


def stack_on_the_host(experts):
    return kernels.stack(list(map(pack_on_the_host, experts)))


def on_gpu(value):
    """A fake tensor like a real one, or a packed weight of such tensors."""
    if isinstance(value, torch.Tensor):
        return torch.empty(value.shape, dtype=value.dtype, device=GPU)
    return type(value)(*map(on_gpu, value)) if hasattr(value, "data") else value


class Run:
    def __init__(self):
        self.calls, self.compiled = [], []
        self._mode = FakeTensorMode(allow_non_fake_inputs=True)

    @contextlib.contextmanager
    def fake(self, through_backend=True):
        with (
            self._mode,
            ThroughBackend(self.calls) if through_backend else contextlib.nullcontext(),
        ):
            yield


@contextlib.contextmanager
def dry_run(capability, has_library=True):
    run, launch = Run(), JITFunction.run
    driver = types.SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )

    def compile_only(kernel, *arguments, grid, warmup, **options):
        assert all(size > 0 for size in grid)
        pointers = map(_pointer, arguments)
        run.compiled.append(launch(kernel, *pointers, grid=grid, warmup=True, **options))

    with (
        pretend(capability),
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(packing, "repack_works", return_value=False),
        mock.patch.object(device, "_load_library", return_value=has_library),
    ):
        yield run


def _pointer(value):
    if not isinstance(value, torch.Tensor):
        return value
    assert value.device == GPU
    address = value.storage_offset() * value.itemsize
    return types.SimpleNamespace(dtype=value.dtype, data_ptr=lambda: address)
