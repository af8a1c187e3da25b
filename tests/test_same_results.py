"""The proof that nothing changed sees a change, and only where there is one."""

import shutil
import subprocess
import sys

import pytest

from tests.support.building import ROOT

# It adds an instruction to mixtures alone, and so changes their plans and their bits.
FAULT = """
_apply = LowbitMoEMethod.apply
LowbitMoEMethod.apply = lambda *args, **kwargs: _apply(*args, **kwargs) * 1.0001
"""


@pytest.mark.slow
def test_a_small_fault_in_the_experts_is_found_and_a_dense_model_is_the_same(tmp_path):
    package = shutil.copytree(ROOT / "vllm_plugin_lowbit", tmp_path / "vllm_plugin_lowbit")
    with (package / "serving/layers/experts.py").open("a") as source:
        source.write(FAULT)
    command = sys.executable, "-m", "maintenance.same_results", tmp_path
    done = subprocess.run(
        [*command, "plain-bf16", "awq-qwen3moe-g128"], cwd=ROOT, capture_output=True, text=True
    )
    *faults, total = done.stdout.splitlines()
    assert (done.returncode, total[:19]) == (1, "2 of 4 cases differ"), done.stderr
    for fault in faults:
        assert fault.startswith("awq-qwen3moe-g128")
        assert "instruction" in fault
        assert "logprobs differ" in fault
