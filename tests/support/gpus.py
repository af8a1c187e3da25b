"""Changing what the GPU backend believes about its GPU."""

import contextlib
import types
from unittest import mock

import torch


@contextlib.contextmanager
def pretend(capability):
    major, minor = divmod(capability, 10)
    found = types.SimpleNamespace(
        name="pretend GPU", major=major, minor=minor, multi_processor_count=132
    )
    with mock.patch.object(torch.cuda, "get_device_properties", return_value=found):
        forget_choices()
        yield
    forget_choices()


def forget_choices():
    from vllm_plugin_lowbit.kernels.gpu import device, self_check, table

    for function in (device.gpu_of, table._candidates, self_check.repack_works):
        function.cache_clear()
    table._failed.clear()
    self_check._passed.clear()
    self_check._passed_alone.clear()
