"""The GPU backend on CPU tensors: the CUDA sources on fibers, and Triton in its interpreter."""

import os
import sysconfig
from pathlib import Path

from tests.support.building import cmake_build, sanitizer_variables


def environment(variant):
    """For a process that calls `tests.emulator.device.install`, as "sanitized" or "plain"."""
    folder = cmake_build(Path(__file__).parent, "emulator", PACKAGES=sysconfig.get_path("platlib"))
    variables = {"LOWBIT_EMULATOR": str(folder / f"lib{variant}.so"), "TRITON_INTERPRET": "1"}
    return os.environ | variables | (sanitizer_variables() if variant == "sanitized" else {})
