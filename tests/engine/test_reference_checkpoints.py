"""The checkpoints that the real quantizers wrote, through the real engine."""

import shutil

import pytest

from tests.support.engine import MODES, assert_agrees, assert_shared_agrees, shared_checkpoint
from tests.support.models import edit_config

NAMES = [
    "awq-llama-g128",
    "awq-llama-g128-odd-groups",
    "awq-llama-g32-skip",
    "awq-mixtral-g64",
    "awq-qwen2-g64",
    "awq-qwen3moe-g128",
    "ct-fp8-block",
    "ct-fp8-dynamic",
    "ct-fp8-static",
    "ct-mxfp4a16",
    "ct-nvfp4a16",
    "ct-w4a16-actorder-group",
    "ct-w4a16-asym-g128",
    "ct-w4a16-g128",
    "ct-w4a16-g32-kimi-moe",
    "ct-w8a16",
    "fp8-block-deepseek-v3",
    "fp8-block-qwen3",
    "fp8-block-qwen3-odd-blocks",
    "gguf-iq4_nl",
    "gguf-iq4_xs",
    "gguf-q2_k",
    "gguf-q3_k_m",
    "gguf-q4_0",
    "gguf-q4_k_m",
    "gguf-q5_k_m",
    "gguf-q8_0",
    "gptq-4bit-g128",
    "gptq-4bit-g32-asym-v1",
    "gptq-4bit-g32-asym-v2",
    "gptq-4bit-g64-descact",
    "gptq-8bit-g128",
    "plain-llama-bf16",
    "torchao015-e4m3",
    "torchao015-e4m3-noprefix",
    "torchao015-e5m2",
    "torchao018-e4m3",
    "modelopt-fp8",
    "modelopt-nvfp4",
    "ct-w8a8",
    "ct-w8a8-static",
]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", NAMES)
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
