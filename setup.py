"""Builds the native libraries with CMake and ninja. Everything else is in pyproject.toml."""

import ctypes.util
import importlib.util
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import cmake
import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
CPU, CUDA = "vllm_plugin_lowbit._cpu", "vllm_plugin_lowbit._cuda"


def wants_cuda() -> bool:
    choice = os.environ.get("LOWBIT_CUDA", "")
    if choice not in ("", "0", "1"):
        raise SystemExit(f"LOWBIT_CUDA is {choice!r}. Set it to 1 or 0, or leave it out.")
    return choice == "1" if choice else ctypes.util.find_library("cuda") is not None


def cuda_requirements() -> list[str]:
    return tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"]["cuda"]


def installed(package: str, inside: str = "") -> Path:
    spec = importlib.util.find_spec(package)
    for folder in spec.submodule_search_locations if spec else ():
        if (path := Path(folder, inside)).exists():
            return path
    raise SystemExit(
        f"The build needs {Path(package, inside)}. Install torch first and, for the CUDA library, "
        f"{' '.join(cuda_requirements())}. LOWBIT_CUDA=0 skips that library."
    )


def cpu_settings() -> dict[str, object]:
    return {"Python_EXECUTABLE": sys.executable, "pybind11_DIR": pybind11.get_cmake_dir()}


def cuda_settings() -> dict[str, object]:
    installed("torch", "lib/libtorch_cuda.so")  # Or a CPU-only torch fails minutes later.
    nvcc = installed("nvidia", "cu13/bin/nvcc")
    return {
        "CMAKE_CUDA_COMPILER": nvcc,
        "CMAKE_CUDA_COMPILER_LAUNCHER": shutil.which("ccache") or "",
        "CMAKE_CUDA_FLAGS": f"-L{nvcc.parents[1] / 'lib'}",  # Where the wheel keeps the runtime.
        "CUTLASS_DIR": installed("cutlass_library", "source"),
    }


class CMakeBuild(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        """The CUDA library is no Python module, and so fits every version of Python."""
        if fullname.endswith("_cuda"):
            return f"{Path(*fullname.split('.'))}.so"
        return super().get_ext_filename(fullname)

    def build_extension(self, ext: Extension) -> None:
        source, name, own_settings = {
            CPU: (ROOT, f"cmake-{sys.implementation.cache_tag}", cpu_settings),
            CUDA: (ROOT / "csrc" / "cuda", "cmake-cuda", cuda_settings),
        }[ext.name]
        build = ROOT / "build" / name  # self.build_temp is new each time.
        settings = own_settings() | {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_CXX_COMPILER_LAUNCHER": shutil.which("ccache") or "",
            "CMAKE_INSTALL_PREFIX": Path(self.get_ext_fullpath(ext.name)).resolve().parent,
            "CMAKE_MAKE_PROGRAM": Path(ninja.BIN_DIR) / "ninja",
            "TORCH_DIR": installed("torch"),
        }
        program = Path(cmake.CMAKE_BIN_DIR) / "cmake"
        definitions = [f"-D{name}={value}" for name, value in settings.items()]
        # The cache may name the tools of a build environment that is gone. The objects stay.
        (build / "CMakeCache.txt").unlink(missing_ok=True)
        subprocess.run(
            [program, "-G", "Ninja", "-S", source, "-B", build, *definitions], check=True
        )
        jobs = str(len(os.sched_getaffinity(0)))
        subprocess.run([program, "--build", build, "-j", jobs, "-t", "install"], check=True)


setup(
    ext_modules=[Extension(name, sources=[]) for name in ([CPU, CUDA] if wants_cuda() else [CPU])],
    setup_requires=cuda_requirements() if wants_cuda() else [],
    cmdclass={"build_ext": CMakeBuild},
)
