"""Builds the native library with CMake and ninja. Everything else is in pyproject.toml."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import cmake
import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent


def torch_folder() -> Path:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise SystemExit("The build needs torch's headers: install torch first.")
    return Path(spec.origin).parent


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        # Not self.build_temp, which is new each time and so would recompile everything.
        build = ROOT / "build" / f"cmake-{sys.implementation.cache_tag}"
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_INSTALL_PREFIX": Path(self.get_ext_fullpath(ext.name)).resolve().parent,
            "CMAKE_MAKE_PROGRAM": Path(ninja.BIN_DIR) / "ninja",
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
            "TORCH_DIR": torch_folder(),
        }
        program = Path(cmake.CMAKE_BIN_DIR) / "cmake"
        definitions = [f"-D{name}={value}" for name, value in settings.items()]
        configure = [program, "--fresh", "-G", "Ninja", "-S", ROOT, "-B", build, *definitions]
        subprocess.run(configure, check=True)
        jobs = str(len(os.sched_getaffinity(0)))
        subprocess.run([program, "--build", build, "-j", jobs, "-t", "install"], check=True)


setup(
    ext_modules=[Extension("vllm_plugin_lowbit._cpu", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
