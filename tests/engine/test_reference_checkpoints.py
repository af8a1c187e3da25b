"""The checkpoints that the real quantizers wrote, through the real engine."""

import shutil

import pytest

from tests.support.engine import MODES, assert_agrees, assert_shared_agrees, shared_checkpoint
from tests.support.models import edit_config
from tests.support.references import NAMES, UNUSUAL


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", NAMES + UNUSUAL)
def test_logits(name, mode):
    assert_shared_agrees(name, mode, lowbit={"weights": "keep"})


@pytest.mark.parametrize("name", NAMES)
def test_logits_without_the_step_plan(name):
    assert_shared_agrees(name, "exact", lowbit={"weights": "keep"}, enforce_eager=True)


@pytest.mark.parametrize(
    ("name", "flag"),
    [
        ("awq-qwen2-g64", None),
        ("awq-qwen2-g64", "awq"),
        ("plain-llama-bf16", None),
        ("gguf-q4_0", None),
    ],
)
def test_the_platform_needs_no_flag_and_then_rounds_nothing(name, flag):
    assert_shared_agrees(name, "exact", quantization=flag)


def test_modelopt_with_its_config_in_a_file_of_its_own_and_no_flag(tmp_path):
    original, reference = shared_checkpoint("modelopt-nvfp4")
    folder = shutil.copytree(original, tmp_path / "model")
    edit_config(folder, quantization_config=None)
    assert_agrees(folder, reference, "exact", quantization=None)
