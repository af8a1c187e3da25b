"""The checkpoints that the real quantizers wrote, through the real engine."""

import pytest
from safetensors.torch import load_file

from tests.support.engine import MODES, assert_agrees, shared_checkpoint

NAMES = [
    "awq-llama-g128",
    "awq-llama-g128-odd-groups",
    "awq-llama-g32-skip",
    "awq-qwen2-g64",
    "ct-w4a16-actorder-group",
    "ct-w4a16-asym-g128",
    "ct-w4a16-g128",
    "ct-w8a16",
    "gptq-4bit-g128",
    "gptq-4bit-g32-asym-v1",
    "gptq-4bit-g32-asym-v2",
    "gptq-4bit-g64-descact",
    "gptq-8bit-g128",
    "plain-llama-bf16",
]


def check(name, mode, **options):
    folder = shared_checkpoint(name)
    assert_agrees(folder, load_file(folder / "reference/expected.safetensors"), mode, **options)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", NAMES)
def test_logits(name, mode):
    check(name, mode, lowbit={"weights": "keep"})


@pytest.mark.parametrize(
    ("name", "flag"),
    [("awq-qwen2-g64", None), ("awq-qwen2-g64", "awq"), ("plain-llama-bf16", None)],
)
def test_the_platform_needs_no_flag_and_then_rounds_nothing(name, flag):
    check(name, "exact", quantization=flag)


@pytest.mark.parametrize("name", ["gptq-4bit-g64-descact", "awq-llama-g128-odd-groups"])
def test_tensor_parallel(name):
    check(name, "exact", tensor_parallel_size=2)
