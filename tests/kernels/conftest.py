import pytest
import torch

from vllm_plugin_lowbit.kernels.cpu.library import native


@pytest.fixture(params=native.supported_isas())
def isa(request):
    before = native.active_isa()
    native.select_isa(request.param)
    yield request.param
    native.select_isa(before)


@pytest.fixture
def set_threads():
    before = native.thread_count()
    yield native.set_thread_count
    native.set_thread_count(before)


@pytest.fixture
def set_one_stream():
    before = native.reads_one_stream()
    yield native.set_reads_one_stream
    native.set_reads_one_stream(before)


@pytest.fixture(autouse=True)
def _poisoned_outputs():
    """In this mode torch fills new tensors with NaN, so an element left unwritten shows."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
