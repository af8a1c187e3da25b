"""The command for the next release finds what broke lowbit between the two that it supports."""

import re
import zipfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from maintenance.next_vllm.__main__ import report
from maintenance.next_vllm.release import Release
from tests.support.building import ROOT

OLDER = ROOT / "build" / "older-vllm"
KNOWN_BREAKS = [
    ("New branches for a CPU", r"QwenGatedDeltaNetAttention.__init__\n.*is_cpu\(\).*bfloat16"),
    ("Code that stopped reading what lowbit sets", "gemma4_mm:.* mm_prefix_range_tensor"),
    ("Names that are gone", "Scheduler._reserve_prefill_lookahead"),
    ("Bodies that lowbit patches or overrides", r"_create_lora_modules[\s\S]*is_lora_enabled"),
    ("Signatures that changed", "CPUSampler._sample_random"),
    ("Names that are gone", "EngineCoreOutput.new_logprobs"),
    ("Code that stopped reading what lowbit sets", "grammar_bitmask .* num_speculative_tokens"),
]
OURS = """
from vllm.runner import Runner, Step, helper

class Ours(Runner):
    def run(self, step: Step):
        step.is_urgent = "The runner is late." in helper(step.old_field)
"""
OLD = """
class Step:
    old_field: int
    unused_field: int

class Runner:
    def run(self, step):
        return 1

    def loop(self, step):
        if step.is_urgent:
            self.run(step)

def helper(value):
    return "The runner is late."

def unused(value):
    return 1
"""
EDITS = {
    "_field": "_member",
    "(value)": "(value, limit)",
    "return 1": "return 2  # Only the code counts.",
    "step.is_urgent": "platform.is_cpu()",
    "is late": "was late",
}


def test_each_kind_of_change_is_found_in_a_wheel_and_nothing_else(tmp_path):
    (tmp_path / "serving").mkdir()
    (tmp_path / "serving/ours.py").write_text(OURS)
    new = OLD
    for before, after in EDITS.items():
        new = new.replace(before, after)
    for name, text in (("old.whl", OLD), ("new.whl", new)):
        with zipfile.ZipFile(tmp_path / name, "w") as wheel:
            wheel.writestr("vllm/runner.py", text)
    found = report(Release(tmp_path / "old.whl"), Release(tmp_path / "new.whl"), tmp_path)
    names = [[finding.splitlines()[0] for finding in section] for section in found.values()]
    assert names == [
        ["vllm.runner:Step.old_field"],
        ["'The runner is late.'"],
        ["vllm.runner:helper"],
        ["vllm.runner:Runner.loop no longer has is_urgent"],
        ["vllm.runner:Runner.loop"],
        ["vllm.runner:Runner.run"],
        ["vllm.runner:Runner.loop"],
        ["vllm.runner:helper"],
    ]


@pytest.mark.slow
@pytest.mark.skipif(not OLDER.exists(), reason="`make test-older-vllm` installs the older release")
def test_it_points_at_the_causes_of_the_breaks_between_0_35_and_0_36():
    newest = Release(Path(find_spec("vllm").origin).parents[1])
    found = report(Release(OLDER), newest, ROOT / "vllm_plugin_lowbit")
    for section, pattern in KNOWN_BREAKS:
        assert any(re.search(pattern, finding) for finding in found[section]), pattern
