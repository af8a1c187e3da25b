"""Models split over two ranks, which are two processes."""

import pytest

from tests.support.engine import assert_agrees
from tests.support.models import AWQ, BLOCK_FP8, COMPRESSED, DEEPSEEK, write_model
from tests.support.references import PIPELINE, SPLITS, TENSOR, reference_checkpoint

MADE = {
    "awq, a cut group": ("llama", AWQ, {"intermediate_size": 160}),
    "kimi": ("deepseek_v3", COMPRESSED, DEEPSEEK),
    "deepseek": ("deepseek_v3", BLOCK_FP8, DEEPSEEK),
}


@pytest.mark.parametrize(("name", "split"), SPLITS)
def test_reference_checkpoints(name, split):
    assert_agrees(*reference_checkpoint(name), "exact", **split)


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("awq-qwen3moe-g128", TENSOR),
        ("fp8-block-qwen3-odd-blocks", TENSOR),
        ("gptq-4bit-g64-descact", TENSOR),
        ("gptq-4bit-g64-descact", PIPELINE),
    ],
)
def test_sixteen_bits_between_ranks_and_rounded_activations_across_a_cut(name, split):
    assert_agrees(*reference_checkpoint(name), "default", **split)


@pytest.mark.parametrize(
    ("case", "mode"), [*((case, "exact") for case in MADE), ("kimi", "default")]
)
def test_layers_that_no_reference_checkpoint_has(tmp_path, case, mode):
    family, format_, settings = MADE[case]
    assert_agrees(tmp_path, write_model(tmp_path, family, format_, **settings), mode, **TENSOR)
