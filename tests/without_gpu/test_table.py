"""The kernel that each scheme gets on each GPU."""

import pytest
import torch

from tests.support.weights import GPU_SCHEMES, integers
from tests.without_gpu.dry_run import GPU, dry_run, pack_on_the_host
from vllm_plugin_lowbit.kernels.gpu import device, table

BF16, FP32 = torch.bfloat16, torch.float32


def chosen(weight, capability, tokens=1, dtype=BF16, has_library=True, may_quantize=True):
    with dry_run(capability, has_library):
        case = table.Case(GPU, pack_on_the_host(weight).layout, dtype, may_quantize)
        return table.choose(case, tokens).name


@pytest.mark.parametrize(
    ("scheme", "capability", "options", "kernel"),
    [
        ("int4", 80, {"tokens": 255}, "CUDA W4A16"),
        ("int4", 80, {"tokens": 256}, "CUDA dequantization and cuBLAS"),
        ("int4-g64-act-order", 86, {}, "CUDA W4A16"),
        ("int4-minimums", 120, {}, "CUDA W4A16"),
        ("int4", 75, {}, "Triton"),
        ("int4", 90, {"has_library": False}, "Triton"),
        ("int4", 90, {"dtype": FP32}, "Triton"),
        ("int4-g16", 90, {}, "Triton"),
        ("int8", 90, {"tokens": 256}, "Triton dequantization and cuBLAS"),
        ("mxfp4", 90, {}, "Triton"),
        ("e4m3-block", 90, {"tokens": 4096}, "CUTLASS block FP8"),
        ("e4m3-block", 90, {"may_quantize": False}, "Triton"),
        ("e4m3-block", 90, {"has_library": False}, "Triton"),
        ("e4m3-block", 89, {}, "Triton"),
        ("e4m3-block", 100, {}, "Triton"),
        ("e4m3-g128", 90, {}, "Triton"),
        ("e4m3-tensor", 89, {"has_library": False}, "torch._scaled_mm"),
        ("e4m3-channel", 90, {}, "torch._scaled_mm"),
        ("e4m3-channel", 86, {}, "Triton"),
        ("e5m2-channel", 90, {}, "Triton"),
        ("bf16", 80, {}, "cuBLAS"),
        ("fp16", 80, {}, "cuBLAS in fp16"),
    ],
)
def test_choice(scheme, capability, options, kernel):
    assert chosen(GPU_SCHEMES[scheme](256, 256), capability, **options) == kernel


@pytest.mark.parametrize("group", [32, 33, 48, 80, 100, 128, 1000])
def test_any_group_of_32_and_up_gets_tensor_cores_wherever_it_is_cut(group):
    assert chosen(integers(8, 2000, group=group).slice_columns(16, 1990), 80) == "CUDA W4A16"


def test_a_gpu_that_is_too_old_is_refused_by_name():
    with pytest.raises(NotImplementedError, match="pretend GPU is sm_70"):
        chosen(integers(8, 32), 70)


def test_a_missing_library_is_named_with_its_fix(monkeypatch, tmp_path):
    warnings = []
    monkeypatch.setattr(device, "LIBRARY", tmp_path / "_cuda.so")
    monkeypatch.setattr(device.logger, "warning", lambda text, cause: warnings.append(text % cause))
    assert not device._load_library.__wrapped__()
    assert "No such file" in warnings[0]
    assert "LOWBIT_CUDA=1 pip install" in warnings[0]
