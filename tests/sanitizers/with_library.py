"""Runs the property tests and the long paths on the CPU library that the argument names."""

import importlib.util
import sys

import pytest
import torch  # noqa: F401  (the library links to it)

import vllm_plugin_lowbit.kernels.operators  # noqa: F401

spec = importlib.util.spec_from_file_location("vllm_plugin_lowbit._cpu", sys.argv[1])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
tests = [
    "tests/kernels/test_properties.py",
    "tests/kernels/test_long_paths.py",
    "tests/kernels/test_recurrence.py",
    "tests/plan/test_recording.py",
]
sys.exit(pytest.main([*tests, "--exitfirst", "--capture=no", "--verbose", *sys.argv[2:]]))
