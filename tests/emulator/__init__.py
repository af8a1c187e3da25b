"""The GPU backend on CPU tensors: the CUDA sources on fibers, and Triton in its interpreter."""

import os
import subprocess
import sysconfig
from pathlib import Path

from filelock import FileLock

ROOT = Path(__file__).resolve().parents[2]


def build(variant):
    """Returns the path of the library, which is "sanitized" or "plain"."""
    folder, tools = ROOT / "build" / "emulator", Path(sysconfig.get_path("scripts"))
    folder.mkdir(parents=True, exist_ok=True)
    settings = [
        f"-DPACKAGES={sysconfig.get_path('platlib')}",
        f"-DCMAKE_MAKE_PROGRAM={tools}/ninja",
    ]
    with FileLock(folder / "lock"):
        source = ROOT / "tests" / "emulator"
        for step in (["-G", "Ninja", "-S", source, "-B", folder, *settings], ["--build", folder]):
            subprocess.run([tools / "cmake", *step], check=True)
    return folder / f"lib{variant}.so"


def environment(variant):
    """For a process in which `tests.emulator.device.install` is called."""
    variables = {"LOWBIT_EMULATOR": str(build(variant)), "TRITON_INTERPRET": "1"}
    if variant == "sanitized":
        # libstdc++ too, or the sanitizer cannot pass an exception on.
        preloaded = [
            subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
            for name in ("libasan.so", "libstdc++.so")
        ]
        variables |= {"LD_PRELOAD": " ".join(preloaded), "ASAN_OPTIONS": "detect_leaks=0"}
    return os.environ | variables
