"""The commands for a machine with a GPU, rehearsed on the emulator."""

import subprocess
import sys

import pytest

from tests import emulator
from tests.rehearsal import setting
from tests.support.building import ROOT
from tests.support.references import FOLDERS

pytestmark = pytest.mark.slow


def run(variant, *arguments, **variables):
    environment = emulator.environment(variant) | variables
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-8000:]
    assert "skipped" not in done.stdout
    return done.stdout


def test_gpu_check_under_sanitizers_without_vllm_or_the_cpu_library(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nsys.modules.update({'vllm': None, 'vllm_plugin_lowbit._cpu': None})"
    )
    output = run("sanitized", "-m", "tests.gpu_check", PYTHONPATH=str(tmp_path))
    assert "Marlin: FileNotFoundError" in output
    (header,) = (line for line in output.splitlines() if "TFLOP/s" in line)
    assert all(
        name in header
        for name in ("cuBLAS bf16", "our W4A16", "our dequantize", "our Triton", "stand-in")
    )


def test_gpu_smoke_on_one_checkpoint_for_each_kernel():
    blocks = "fp8-block-deepseek-v3"  # An extra, which has experts too.
    blocks = blocks if blocks in FOLDERS else "fp8-block-qwen3-odd-blocks"
    names = ["awq-qwen3moe-g128", "gptq-4bit-g64-descact", "ct-fp8-static", blocks]
    cases = [f"tests/gpu_smoke/test_engine.py::test_defaults[{name}]" for name in names]
    cases.append("tests/gpu_smoke/test_engine.py::test_experts_in_host_memory")
    assert "8 passed" in run("plain", "-m", "pytest", "-q", *cases)


# Only the choice of kernels differs between GPUs, and among the families only that for block FP8.
KERNEL_CHOICES = [
    "tests/rehearsal/test_stock_kernels.py",
    "tests/rehearsal/test_families.py::test_a_family[deepseek-v3]",
]


@pytest.mark.parametrize("capability", [89, 90])
def test_vllms_cuda_platform(capability):
    tests = ["tests/rehearsal"] if capability == 90 else KERNEL_CHOICES
    arguments = "-m", "pytest", "-q", "--tb=short", *tests
    assert " passed" in run("plain", *arguments, **setting.variables(capability))
