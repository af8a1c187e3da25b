"""The reference checkpoints on two ranks."""

import pytest

from tests.support.engine import MODES, assert_shared_agrees

TENSOR = {"tensor_parallel_size": 2}
SPLITS = {
    "a cut group": ("awq-llama-g128-odd-groups", TENSOR),
    "a cut block": ("fp8-block-qwen3-odd-blocks", TENSOR),
    "act-order": ("gptq-4bit-g64-descact", TENSOR),
    "gguf": ("gguf-q4_k_m", TENSOR),
    "torchao": ("torchao015-e4m3-noprefix", TENSOR),
    "kimi": ("ct-w4a16-g32-kimi-moe", TENSOR),
    "deepseek": ("fp8-block-deepseek-v3", TENSOR),
    "pipeline": ("awq-qwen2-g64", {"pipeline_parallel_size": 2}),
    "experts": ("awq-qwen3moe-g128", TENSOR | {"enable_expert_parallel": True}),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("split", SPLITS)
def test_logits(split, mode):
    name, options = SPLITS[split]
    assert_shared_agrees(name, mode, **options)
