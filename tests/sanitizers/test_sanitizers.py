"""The CPU library under AddressSanitizer and UBSan, and its thread pool under ThreadSanitizer."""

import os
import subprocess
import sys
from pathlib import Path

import pybind11
import pytest
import torch

from tests.support.building import ROOT, cmake_build, sanitizer_variables
from vllm_plugin_lowbit.kernels.cpu.library import native

pytestmark = pytest.mark.slow

CHECKS = "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
CHECKS += " --param asan-instrumentation-with-call-threshold=0"  # Calls are quicker to compile.


def test_no_arguments_crash_an_operator():
    folder = cmake_build(
        ROOT,
        "sanitized",
        CMAKE_BUILD_TYPE="None",
        CMAKE_CXX_FLAGS=f"-O0 -g1 {CHECKS} -D_GLIBCXX_ASSERTIONS",
        CMAKE_PROJECT_INCLUDE=Path(__file__).with_name("runnable_sets.cmake"),
        RUNNABLE_SETS=";".join(native.supported_isas()),
        TORCH_DIR=Path(torch.__file__).parent,
        Python_EXECUTABLE=sys.executable,
        pybind11_DIR=pybind11.get_cmake_dir(),
    )
    (library,) = folder.glob("_cpu*.so")
    # It would run as the library loads, also on a processor that lacks its instructions.
    symbols = subprocess.check_output(["nm", *folder.rglob("simd/*.o")], text=True)
    assert "_GLOBAL__sub_I" not in symbols, "an instruction set's code initializes a global"
    limits = "allocator_may_return_null=1", "max_allocation_size_mb=256"
    done = subprocess.run(
        [sys.executable, "-m", "tests.sanitizers.with_library", library],
        env=os.environ | sanitizer_variables(*limits),
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[:6000]


def test_the_thread_pool_has_no_race(tmp_path):
    sources = Path(__file__).with_name("pool_stress.cpp"), ROOT / "csrc/cpu/thread_pool.cpp"
    flags = ["-std=c++20", "-O1", "-g", "-fsanitize=thread", f"-I{ROOT / 'csrc'}"]
    subprocess.run(["c++", *flags, *sources, "-o", tmp_path / "stress"], check=True)
    # The sanitizer cannot map its memory under the address randomization of recent kernels.
    done = subprocess.run(["setarch", "-R", tmp_path / "stress"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
