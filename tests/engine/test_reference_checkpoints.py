"""The checkpoints that the real quantizers wrote, through the real engine."""

import shutil

import pytest

from tests.support.engine import MODES, assert_agrees
from tests.support.models import edit_config
from tests.support.references import CHECKPOINTS, EXTRAS, NAMES, reference_checkpoint


def test_the_repositorys_checkpoints_stay_under_ten_megabytes():
    files = [file for name in NAMES for file in (CHECKPOINTS / name).rglob("*")]
    files += CHECKPOINTS.glob("*.tar.xz")
    assert 0 < sum(file.stat().st_size for file in files if file.is_file()) < 10_000_000


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", NAMES + EXTRAS)
def test_logits(name, mode):
    assert_agrees(*reference_checkpoint(name), mode, lowbit={"weights": "keep"})


# Packing is the same with or without the plan, so one checkpoint serves for each kind of layer.
@pytest.mark.parametrize(
    "name",
    [
        "awq-qwen3moe-g128",
        "ct-fp8-static",
        "fp8-block-qwen3-odd-blocks",
        "gguf-q3_k_m",
        "gptq-4bit-g64-descact",
        "plain-bf16",
    ],
)
def test_logits_without_the_step_plan(name):
    assert_agrees(
        *reference_checkpoint(name), "exact", lowbit={"weights": "keep"}, enforce_eager=True
    )


@pytest.mark.parametrize(
    ("name", "flag"),
    [
        ("awq-qwen3moe-g128", None),
        ("awq-qwen3moe-g128", "awq"),
        ("plain-bf16", None),
        ("gguf-q3_k_m", None),
        ("auto-round-gptq", None),
        ("mlx-mixed", None),
    ],
)
def test_the_platform_needs_no_flag_and_then_rounds_nothing(name, flag):
    assert_agrees(*reference_checkpoint(name), "exact", quantization=flag)


def test_modelopt_with_its_config_in_a_file_of_its_own_and_no_flag(tmp_path):
    original, reference = reference_checkpoint("modelopt-nvfp4")
    folder = shutil.copytree(original, tmp_path / "model")
    edit_config(folder, quantization_config=None)
    assert_agrees(folder, reference, "exact", quantization=None)
