"""LFM2, Granite 4's hybrids and Nemotron-H: short convolutions and Mamba-2 beside attention."""

import re

import pytest
import torch

from tests.engine.test_adapters import assert_served_as_trained
from tests.support.engine import assert_agrees, refusal
from tests.support.families import HYBRIDS
from tests.support.loading import assert_loads
from tests.support.models import (
    AWQ,
    COMPRESSED,
    GPTQ,
    as_compressed,
    edit_config,
    edit_tensors,
    logits_of,
    write_model,
)
from tests.support.speculation import assert_same, prompts, without_drafts

SLOW = pytest.mark.slow


def write_hybrid(folder, name, format_=None, **changes):
    family, settings = HYBRIDS[name]
    return write_model(folder, family, format_, **settings | changes)


@pytest.mark.parametrize(
    ("name", "format_", "changes"),
    [
        ("lfm2", None, {"conv_bias": True, "conv_L_cache": 4}),
        ("granite-hybrid-moe", None, {"time_step_limit": (0.9, 1.5), "mamba_proj_bias": True}),
        pytest.param("nemotron-h", None, {}, marks=pytest.mark.each_vllm),
        ("nemotron-h-moe", AWQ, {}),  # vLLM 0.35 refuses experts without a gate on a CPU.
        pytest.param("lfm2-moe", GPTQ, {"routed_scaling_factor": 1.5}, marks=SLOW),
        pytest.param("granite-hybrid", COMPRESSED, {"mamba_conv_bias": False}, marks=SLOW),
    ],
)
def test_it_agrees_with_transformers(tmp_path, name, format_, changes):
    reference = write_hybrid(tmp_path, name, format_, **changes)
    assert_agrees(tmp_path, reference, "exact", {"weights": "keep"})
    assert_agrees(tmp_path, reference, "default", {"weights": "keep"})
    assert_loads(tmp_path, reference)


@SLOW
def test_granites_experts_quantized_one_by_one(tmp_path):
    """As llm-compressor stores them."""
    write_hybrid(tmp_path, "granite-hybrid-moe")
    stored = {}

    def quantize(tensors):
        for name in [name for name in tensors if re.search(r"moe\.\w+_linear", name)]:
            parts = ("gate", "up") if "input" in name else ("down",)
            tensors[name] = tensors[name].float()
            for expert, fused in enumerate(tensors[name]):
                for part, matrix in zip(parts, fused.chunk(len(parts)), strict=True):
                    layer = f"{name.rsplit('.', 2)[0]}.experts.{expert}.{part}_proj"
                    matrix[:], own = as_compressed(layer, matrix)
                    stored.update({f"{layer}.{key}": own[key].contiguous() for key in own})

    def replace(tensors):
        for name in [name for name in tensors if re.search(r"moe\.\w+_linear", name)]:
            del tensors[name]
        tensors.update(stored)

    edit_tensors(tmp_path, quantize)
    tokens = torch.arange(3, 27)
    reference = {"input_ids": tokens, "logits": logits_of(tmp_path, tokens)}
    edit_tensors(tmp_path, replace)
    edit_config(tmp_path, quantization_config=COMPRESSED[0])
    assert_agrees(tmp_path, reference, "exact")


@SLOW
@pytest.mark.parametrize("name", ["lfm2", "nemotron-h"])
def test_two_ranks(tmp_path, name):
    assert_agrees(tmp_path, write_hybrid(tmp_path, name, AWQ), "exact", tensor_parallel_size=2)


@pytest.mark.each_vllm
@pytest.mark.parametrize(
    ("name", "blocks"),
    [
        pytest.param("lfm2-moe", 28, marks=SLOW),
        pytest.param("nemotron-h-moe", 14, marks=SLOW),
        ("granite-hybrid-moe", 16),
    ],
)
def test_no_batch_chunk_cached_state_or_draft_changes_a_bit(tmp_path, name, blocks):
    """Drafts also prove that the plan is whole, since there are none otherwise."""
    write_hybrid(tmp_path, name)
    edit_config(tmp_path, dtype="bfloat16")
    batch = [(prompt, {"max_tokens": 90}) for prompt in prompts(4, 130)]
    rounds = [batch, [(batch[0][0], {"max_tokens": 9})], [(batch[0][0], {"max_tokens": 20})]]
    expected = without_drafts(tmp_path, rounds, enable_prefix_caching=False, max_num_seqs=1)
    squeeze = {"num_gpu_blocks_override": blocks, "max_num_batched_tokens": 50, "max_num_seqs": 4}
    counted = assert_same(expected, tmp_path, rounds, known=expected[:4], **squeeze)
    assert counted["preempted"]
    assert counted["cached"]


@SLOW
def test_an_adapter_on_every_matrix(tmp_path):
    (model := tmp_path / "model").mkdir()
    reference = write_hybrid(model, "granite-hybrid", AWQ)
    assert assert_served_as_trained(model, reference, tmp_path, ranks=[4])


def test_what_cannot_run_is_refused_by_name(tmp_path):
    write_hybrid(tmp_path, "granite-hybrid")
    assert "cannot be split among 2 ranks" in refusal(tmp_path, tensor_parallel_size=2)
    write_hybrid(tmp_path, "nemotron-h", mamba_hidden_act="gelu")
    assert "mamba_hidden_act 'gelu' in place of 'silu'" in refusal(tmp_path)
