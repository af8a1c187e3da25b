"""What nvcc made of the CUDA library."""

import subprocess
import sys

import pytest

from tests.without_gpu.machine_code import functions_in
from vllm_plugin_lowbit.kernels.gpu.device import LIBRARY

pytestmark = pytest.mark.skipif(not LIBRARY.exists(), reason="build with LOWBIT_CUDA=1")
every_architecture = pytest.mark.parametrize("architecture", ["sm_80", "sm_89", "sm_90a"])


@pytest.fixture(scope="module")
def find():
    functions = functions_in(LIBRARY)
    return lambda architecture, name="": [
        function
        for function in functions
        if function.architecture == architecture and name in function.name
    ]


@every_architecture
def test_every_kernel_is_there_and_none_spills(architecture, find):
    for name in ("repack_kernel", "dequantize_packed", "dequantize_plain", "sum_splits"):
        assert find(architecture, name)
    assert [function.name for function in find(architecture) if function.spills] == []


@every_architecture
def test_w4a16_uses_tensor_cores_and_asynchronous_copies(architecture, find):
    functions = find(architecture, "w4a16_kernel")
    assert len(functions) == 24  # 2 dtypes, 4 tiles and 3 ways to scale.
    assert sum(function.has(r"HMMA\.16816\.F32\.BF16") for function in functions) == 12
    for function in functions:
        assert function.has(r"HMMA\.16816\.F32")
        assert function.has(r"LDGSTS\.E\.BYPASS.*\.128")
        assert function.has(r"LDS\.128")
        assert not function.has(r"ATOM|RED\b")


def test_block_fp8_uses_hoppers_tensor_cores_and_copy_engine(find):
    functions = find("sm_90a", "cutlass")
    assert len(functions) == 4
    assert all(f.has(r"QGMMA.*F32\.E4M3\.E4M3") and f.has("UTMALDG") for f in functions)
    assert any(
        function.has(r"F2FP\.SATFINITE\.E4M3") for function in find("sm_90a", "15quantize_kernel")
    )


def test_the_kernel_that_may_start_early_waits(find):
    (function,) = find("sm_90a", "sum_splits")
    assert function.has("ACQBULK")


def test_it_loads_beside_torch_alone_and_implements_its_operators_for_cuda():
    code = f"""
import torch
torch.ops.load_library({str(LIBRARY)!r})
names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("lowbit::")]
on_cuda = [name for name in names if torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA")]
print(len(on_cuda), len(names))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "7 7\n"
