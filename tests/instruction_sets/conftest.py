"""The kernels of instruction sets that this processor need not have."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from tests.support.building import cmake_build
from vllm_plugin_lowbit.kernels.cpu.library import native

HERE = Path(__file__).resolve().parent
CROSS_COMPILER = "aarch64-linux-gnu-g++"
RACES = "-g1 -fsanitize=thread"
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def build(isa):
    tools = [shutil.which(name) for name in (CROSS_COMPILER, "qemu-aarch64")]
    if platform.machine() != "x86_64" or not all(tools) or not Path("/usr/include/simde").is_dir():
        pytest.skip("needs x86-64 with qemu-user, g++-aarch64-linux-gnu and libsimde-dev")
    if isa == "generic":
        return cmake_build(HERE, "races", ISA=isa, CMAKE_CXX_FLAGS=RACES) / "run_kernel"
    compiler = CROSS_COMPILER if isa == "neon_dot" else "c++"
    return cmake_build(HERE, isa, ISA=isa, CMAKE_CXX_COMPILER=compiler) / "run_kernel"


# An Arm processor without the dot product takes the generic path.
ARM_PROCESSORS = {"neon_dot": "neoverse-n1", "generic": "cortex-a53"}
WITH_I8MM = "max"


@pytest.fixture(scope="module", params=["avx_vnni", "avx512_vnni", *ARM_PROCESSORS])
def run_kernel(request, tmp_path_factory):
    """Calls run_kernel.cpp with numbers, dtypes and contiguous tensors, which it may change."""
    isa, folder = request.param, tmp_path_factory.mktemp("tensors")
    if isa == "races":
        # The sanitizer cannot map its memory under the address randomization of recent kernels.
        isa, command = "generic", ["setarch", "-R", build("generic")]
    elif isa == "neon_i8mm":
        isa, command = "neon_dot", ["qemu-aarch64", "-cpu", WITH_I8MM, build("neon_dot")]
    elif isa in ARM_PROCESSORS:
        command = ["qemu-aarch64", "-cpu", ARM_PROCESSORS[isa], build("neon_dot")]
    else:
        command = [build(isa)]

    def run(*arguments):
        words, files = [], {}
        for argument in arguments:
            if isinstance(argument, torch.Tensor):
                file = folder / str(len(files))
                files[file] = argument.view(-1).view(torch.uint8)
                files[file].numpy().tofile(file)
                argument = file
            words.append(str(DTYPES.index(argument) if argument in DTYPES else argument))
        assert subprocess.check_output([*command, *words], text=True).strip() == isa
        for file, data in files.items():
            data.copy_(torch.from_file(str(file), size=len(data), dtype=torch.uint8))

    return run


@pytest.fixture(autouse=True)
def _generic():
    before = native.active_isa()
    native.select_isa("generic")
    yield
    native.select_isa(before)
