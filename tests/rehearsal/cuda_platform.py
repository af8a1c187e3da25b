"""Makes vLLM choose its CUDA platform. Call `install` before vLLM is imported."""

import ctypes
import os
import types
from unittest import mock

import torch

from tests.rehearsal.setting import DRIVER

CAPABILITY = int(os.environ["LOWBIT_REHEARSAL"])
MEMORY = 80 << 30


def install():
    ctypes.CDLL(str(DRIVER), ctypes.RTLD_GLOBAL)
    _pretend_a_gpu()
    import vllm.platforms

    vllm.platforms.builtin_platform_plugins["cuda"] = lambda: "vllm.platforms.cuda.CudaPlatform"
    platform = type(vllm.platforms.current_platform)
    assert platform.__name__.endswith("CudaPlatform"), platform
    platform.device_type, platform.dispatch_key, platform.dist_backend = "cpu", "CPU", "gloo"
    platform.is_pin_memory_available = platform.is_integrated_gpu = lambda *_: False
    platform.get_global_graph_pool = lambda *_: None


def _pretend_a_gpu():
    major, minor = divmod(CAPABILITY, 10)
    properties = types.SimpleNamespace(
        **{"name": "pretend GPU", "major": major, "minor": minor, "total_memory": MEMORY},
        **{"multi_processor_count": 132, "is_integrated": False},
    )
    answers = {
        torch.cuda: {
            "get_device_properties": properties,
            "get_device_capability": (major, minor),
            "get_device_name": properties.name,
            "current_device": 0,
            "is_current_stream_capturing": False,
        },
        torch.accelerator: {
            **dict.fromkeys(("memory_allocated", "max_memory_allocated", "memory_reserved"), 0),
            **dict.fromkeys(("empty_cache", "synchronize", "reset_peak_memory_stats")),
            "current_device_index": 0,
            "get_memory_info": (MEMORY, MEMORY),
        },
    }
    for module, functions in answers.items():
        for name, answer in functions.items():
            setattr(module, name, lambda *_, answer=answer, **__: answer)
    for name in ("Stream", "Event", "current_stream", "stream"):
        setattr(torch.cuda, name, mock.MagicMock())
