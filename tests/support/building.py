"""Builds C++ for a test, in a folder that later runs reuse."""

import shutil
import subprocess
import sysconfig
from pathlib import Path

from filelock import FileLock

ROOT = Path(__file__).resolve().parents[2]


def cmake_build(source, name, **settings):
    folder, scripts = ROOT / "build" / name, Path(sysconfig.get_path("scripts"))
    settings |= {
        "CMAKE_MAKE_PROGRAM": scripts / "ninja",
        "CMAKE_CXX_COMPILER_LAUNCHER": shutil.which("ccache") or "",
        "CMAKE_CUDA_COMPILER_LAUNCHER": shutil.which("ccache") or "",
    }
    definitions = [f"-D{key}={value}" for key, value in settings.items()]
    steps = ["-G", "Ninja", "-S", source, "-B", folder, *definitions], ["--build", folder]
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        for step in steps:
            subprocess.run([scripts / "cmake", *step], check=True)
    return folder


def sanitizer_variables(*options):
    """For a Python that will load a library built with AddressSanitizer."""
    preloaded = [  # libstdc++ too, or the sanitizer cannot pass an exception on.
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return {
        "LD_PRELOAD": " ".join(preloaded),
        "ASAN_OPTIONS": ":".join(["detect_leaks=0", *options]),
    }
