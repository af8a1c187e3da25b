from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.gpu.checks import AFTER_CUDA, AFTER_TRITON, TRITON, W4A16, assert_within_rounding
from tests.support.experts import HIDDEN, assert_close, by_loop, expert, routes, stacks_of
from tests.support.weights import GPU_SCHEMES, integers
from vllm_plugin_lowbit import kernels
from vllm_plugin_lowbit.kernels.gpu import fp8, operators, self_check, table
from vllm_plugin_lowbit.kernels.gpu.triton_kernels import mixture
from vllm_plugin_lowbit.kernels.operators import ExpertLayer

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


def test_a_kernel_that_takes_another_groups_scale_is_caught(gpu, device, monkeypatch, caplog):
    if gpu.capability != 90:
        pytest.skip("the CUTLASS kernel needs sm_90")
    sound = fp8.quantize_blocks

    def misindexed(*arguments):
        codes, scales = sound(*arguments)
        return codes, scales.roll(1, 0)

    monkeypatch.setattr(fp8, "quantize_blocks", misindexed)
    packed = kernels.pack(GPU_SCHEMES["e4m3-block"](128, 256), device)
    assert TRITON in kernels.self_check(packed, torch.bfloat16)
    assert "'CUTLASS block FP8' FAILED" in caplog.text


def test_a_wrong_lookup_stops_the_start(device, monkeypatch):
    packed, sound = kernels.pack(integers(40, 128), device), operators.embedding
    self_check.check_lookup(packed, torch.bfloat16)
    monkeypatch.setattr(operators, "embedding", lambda ids, *rest: sound(ids // 2 * 2, *rest))
    with pytest.raises(RuntimeError, match="The embedding lookup failed"):
        self_check.check_lookup(packed, torch.float16)


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("activate", lambda sound, up, gate, _: sound(up, gate, "gelu")),
        ("activate", lambda sound, up, gate, name: sound(gate, up, name)),
        ("combine", lambda sound, results, weights, *rest: sound(results, weights.flip(1), *rest)),
    ],
)
def test_a_fault_between_the_experts_products_stops_the_start(name, fault, device, monkeypatch):
    stacks = stacks_of([expert(integers), None, expert(integers)], device)
    layer = ExpertLayer(*stacks, "silu", False)
    self_check.check_mixture(layer, 2, torch.bfloat16)
    monkeypatch.setattr(mixture, name, partial(fault, getattr(mixture, name)))
    with pytest.raises(RuntimeError, match="The layer of experts failed"):
        self_check.check_mixture(layer, 2, torch.float16)
