"""These tests need only torch and Triton. They run on a GPU, or on the emulator's CPU tensors."""

import os

import pytest
import torch

from tests.support.gpus import forget_choices

IS_EMULATED = "LOWBIT_EMULATOR" in os.environ

if IS_EMULATED:
    from tests.emulator.device import install

    install()


def pytest_collection_modifyitems(config, items):
    if IS_EMULATED:
        left_out = [item for item in items if item.get_closest_marker("hardware")]
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if item not in left_out]


@pytest.fixture
def device():
    return torch.device("cpu") if IS_EMULATED else torch.device("cuda", 0)


@pytest.fixture
def gpu(device):
    from vllm_plugin_lowbit.kernels.gpu.device import gpu_of

    return gpu_of(device)


@pytest.fixture
def _with_library(gpu):
    if gpu.capability < 80:
        pytest.skip("the CUDA library needs sm_80")
    assert gpu.has_library, "build it with LOWBIT_CUDA=1"


@pytest.fixture
def _without_library(monkeypatch):
    monkeypatch.setattr("vllm_plugin_lowbit.kernels.gpu.device._load_library", lambda: False)
    forget_choices()


@pytest.fixture(params=["_with_library", "_without_library"])
def _either_install(request):
    request.getfixturevalue(request.param)


@pytest.fixture(autouse=True)
def _fresh_choices():
    forget_choices()
    yield
    forget_choices()


@pytest.fixture(autouse=True)
def _poisoned_outputs(monkeypatch):
    """The backend allocates with `new_empty`. All ones are a NaN in every float type."""
    allocate = torch.Tensor.new_empty

    def poisoned(self, *sizes, **options):
        tensor = allocate(self, *sizes, **options)
        if type(tensor) is torch.Tensor and tensor.numel() and tensor.is_floating_point():
            tensor.view(-1).view(torch.uint8).fill_(255)
        return tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
