"""Each Triton launch that the backend makes, compiled for each kind of GPU."""

from dataclasses import replace
from itertools import product

import pytest
import torch

from tests.support.weights import GPU_SCHEMES
from tests.without_gpu.dry_run import GPU, dry_run, on_gpu, pack_on_the_host, stack_on_the_host
from tests.without_gpu.machine_code import functions_in
from vllm_plugin_lowbit import kernels
from vllm_plugin_lowbit.kernels.nonlinearities import NONLINEARITIES

pytestmark = pytest.mark.slow

# The most shared memory that a block gets. sm_86 shares sm_89's, and its code with sm_80.
SHARED_BYTES = {
    75: 64 << 10,
    80: 99 << 10,
    89: 99 << 10,
    90: 227 << 10,
    100: 227 << 10,
    120: 99 << 10,
}
# Between them, every branch of the decoder.
SCHEMES = [
    "int5-minimums",
    "int4-g64-act-order",
    "int8",
    "int2-two-levels",
    "int6-two-levels",
    "int3",
    "mxfp4",
    "nvfp4",
    "e4m3-block",
    "e5m2-channel",
    "fp32",
    "float-table",
]
every_target = pytest.mark.parametrize("capability", SHARED_BYTES)


def empty(*shape, dtype):
    return torch.empty(shape, dtype=dtype, device=GPU)


def half_for(capability):
    return torch.float16 if capability < 89 else torch.bfloat16


@pytest.fixture
def assert_fit(tmp_path):
    def check(compiled, capability, on_tensor_cores=True):
        for kernel in compiled:
            (tmp_path / "kernel").write_bytes(kernel.asm["cubin"])
            (function,) = functions_in(tmp_path / "kernel")
            assert kernel.metadata.shared <= SHARED_BYTES[capability], kernel.name
            assert not function.spills, kernel.name
            if kernel.name == "product_kernel" and capability >= 80:
                assert function.has(r"HMMA|HGMMA|UTCHMMA") == on_tensor_cores
        return {kernel.name.removesuffix("_kernel") for kernel in compiled}

    return check


# Each takes a second to compile. So Hopper gets every scheme, and each other GPU a third of them.
DENSE_CASES = [
    (scheme, capability)
    for (row, scheme), (column, capability) in product(enumerate(SCHEMES), enumerate(SHARED_BYTES))
    if capability == 90 or row % 3 == column % 3
]


@pytest.mark.parametrize(("scheme", "capability"), DENSE_CASES)
def test_dense(scheme, capability, assert_fit):
    dtype = half_for(capability)
    with dry_run(capability, has_library=False) as run:
        weight = pack_on_the_host(GPU_SCHEMES[scheme](160, 1024))
        with run.fake():
            tokens = 1 if (SCHEMES.index(scheme) + capability // 10) % 2 else 100
            x, bias = empty(tokens, 1024, dtype=dtype), empty(160, dtype=dtype)
            kernels.linear(x, on_gpu(weight), bias, activations="float")
    assert {"product", "sum_splits"} <= assert_fit(run.compiled, capability)


@every_target
def test_fp32_is_not_rounded_to_tf32(capability, assert_fit):
    with dry_run(capability, has_library=False) as run:
        weight = pack_on_the_host(GPU_SCHEMES["int4"](160, 256))
        with run.fake():
            kernels.linear(empty(100, 256, dtype=torch.float32), on_gpu(weight))
    assert assert_fit(run.compiled, capability, on_tensor_cores=False) == {"product"}


@every_target
def test_rows_and_fp8_activations(capability, assert_fit):
    dtype, dynamic = half_for(capability), GPU_SCHEMES["e4m3-channel"](160, 256)
    with dry_run(capability, has_library=False) as run:
        made = (
            GPU_SCHEMES["int4-g64-act-order"](160, 256),
            dynamic,
            replace(dynamic, input_scale=0.1),
        )
        weights = list(map(pack_on_the_host, made))
        with run.fake():
            kernels.embedding(empty(5, dtype=torch.int64), on_gpu(weights[0]), dtype)
            for weight in weights:
                kernels.linear(empty(300, 256, dtype=dtype), on_gpu(weight))
    expected = {"dequantize", "gather"} | ({"quantize"} if capability >= 89 else set())
    assert assert_fit(run.compiled, capability) == expected


@every_target
def test_experts(capability, assert_fit):
    dtype, makers = (
        half_for(capability),
        [GPU_SCHEMES[name] for name in ("int4-g64-act-order", "e4m3-block")],
    )
    with dry_run(capability, has_library=False) as run:
        up, down = (
            stack_on_the_host([makers[0](128, 1024)] * 8),
            stack_on_the_host([makers[1](1024, 128)] * 8),
        )
        with run.fake():
            up, down = on_gpu(up), on_gpu(down)
            for nonlinearity in NONLINEARITIES:
                routes = (empty(2, 2, dtype=torch.float32), empty(2, 2, dtype=torch.int32))
                gate = None if nonlinearity == "relu2" else up
                kernels.moe(
                    empty(2, 1024, dtype=dtype), gate, up, down, *routes, nonlinearity=nonlinearity
                )
    expected = {"count", "place", "gather", "product", "sum_splits", "activate", "combine"}
    assert assert_fit(dict.fromkeys(run.compiled), capability) == expected
