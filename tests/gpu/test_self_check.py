from dataclasses import replace

import pytest
import torch

from tests.gpu.checks import AFTER_CUDA, AFTER_TRITON, TRITON, W4A16, assert_within_rounding
from tests.support.experts import HIDDEN, assert_close, by_loop, expert, routes, stacks_of
from tests.support.weights import GPU_SCHEMES, integers
from vllm_plugin_lowbit import kernels
from vllm_plugin_lowbit.kernels.gpu import table

pytestmark = pytest.mark.usefixtures("_with_library")


def spoil(monkeypatch, rows, names, fault):
    """Applies `fault` to the results of the named kernels."""

    def spoiled(kernel):
        def run(*arguments):
            out = kernel.run(*arguments)
            return fault(arguments[0] if out is None else out)

        return kernel._replace(run=run) if kernel.name in names else kernel

    monkeypatch.setattr(table, rows, tuple(map(spoiled, getattr(table, rows))))


@pytest.mark.parametrize(
    "make",
    [
        GPU_SCHEMES["int4-g64-act-order"],
        GPU_SCHEMES["nvfp4"],
        GPU_SCHEMES["bf16"],
        lambda *shape: GPU_SCHEMES["e4m3-block"](*shape).slice_rows(33, 40),
        lambda *shape: replace(GPU_SCHEMES["e4m3-tensor"](*shape), input_scale=0.0123),
    ],
)
def test_sound_kernels_pass_in_silence(make, device, caplog):
    assert kernels.self_check(kernels.pack(make(40, 128), device), torch.bfloat16)
    assert not caplog.records


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        (lambda out: out.mul_(1.1), "instead of"),
        (
            lambda out: out.index_fill_(1, torch.tensor([39], device=out.device), torch.nan),
            "is nan",
        ),
        (lambda out: out.flip(0) if len(out) > 64 else out, "67 torch.float16 tokens"),
        (lambda out: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_the_next_kernel_takes_over_loudly(fault, report, device, monkeypatch, caplog):
    spoil(monkeypatch, "DENSE", [W4A16], fault)
    weight, x = integers(40, 128), torch.randn(3, 128).half()
    packed = kernels.pack(weight, device)
    assert kernels.self_check(packed, torch.float16) == {TRITON, AFTER_CUDA}
    (record,) = caplog.records
    assert record.levelname == "ERROR"
    assert "'CUDA W4A16' FAILED" in record.message
    assert report in record.message
    assert_within_rounding(kernels.linear(x.to(device), packed), x, weight, None, TRITON)


def test_with_no_kernel_left_nothing_is_served(device, monkeypatch):
    spoil(monkeypatch, "DENSE", [TRITON, AFTER_TRITON], torch.neg)
    packed = kernels.pack(integers(40, 128, bits=8), device)
    with pytest.raises(RuntimeError, match="Every kernel"):
        kernels.self_check(packed, torch.float16)
    with pytest.raises(RuntimeError, match="Every kernel"):
        kernels.linear(torch.ones(1, 128, dtype=torch.float16, device=device), packed)


def test_experts_fall_back_too(device, monkeypatch, caplog):
    spoil(monkeypatch, "GROUPED", ["CUDA grouped W4A16"], torch.Tensor.neg_)
    experts = [None, expert(integers), expert(integers)]
    stacks, x = stacks_of(experts, device), torch.randn(2, HIDDEN).div(8).half()
    assert [kernels.self_check(stack, x.dtype) for stack in stacks] == [{"Triton grouped"}] * 3
    assert len(caplog.records) == 2  # Gate and up share a layout.
    weights, ids = routes(2, 3, 2)
    out = kernels.moe(x.to(device), *stacks, weights.to(device), ids.to(device))
    assert_close(out.cpu(), by_loop(x, experts, weights, ids), 3e-3)


def test_torch_repacks_if_the_cuda_kernel_cannot(device, monkeypatch, caplog):
    monkeypatch.setattr(torch.ops.lowbit, "cuda_repack_int4", lambda words, *_: words.zero_())
    weight = integers(40, 128)
    assert torch.equal(kernels.dequantize(kernels.pack(weight, device)).cpu(), weight.dequantize())
    assert "'CUDA repack' FAILED" in caplog.text
