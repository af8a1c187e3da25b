"""Mixture-of-experts models beyond the reference checkpoints."""

import re

import pytest
import torch

from tests.support import engine
from tests.support.engine import assert_agrees, dummy_logprobs, in_fork, refusal
from tests.support.families import GLM, WIDE_EXPERTS
from tests.support.models import (
    AWQ,
    BLOCK_FP8,
    COMPRESSED,
    DEEPSEEK,
    GPTQ,
    edit_config,
    edit_tensors,
    is_projection,
    stack_experts,
    write_model,
)


@pytest.mark.parametrize("format_", [GPTQ, BLOCK_FP8], ids=["act-order", "fp8"])
def test_experts_cut_through_a_group_or_block(tmp_path, format_):
    reference = write_model(tmp_path, "qwen3_moe", format_, **WIDE_EXPERTS)
    assert_agrees(tmp_path, reference, "exact", tensor_parallel_size=2)


def test_shared_experts_on_the_transformers_backend(tmp_path):
    def quantizes(name):
        return is_projection(name) and "shared_expert_gate" not in name

    settings = WIDE_EXPERTS | {"shared_expert_intermediate_size": 64}
    assert_agrees(tmp_path, write_model(tmp_path, "qwen2_moe", AWQ, quantizes, **settings), "exact")


@pytest.mark.slow
def test_phi_moe_with_the_published_biases_and_with_transformers_defaults(tmp_path):
    for has_biases in (True, False):
        biases = dict.fromkeys(("attention_bias", "lm_head_bias"), has_biases)
        reference = write_model(tmp_path, "phimoe", AWQ, num_local_experts=4, **biases)
        assert_agrees(tmp_path, reference, "exact")
    edit_config(tmp_path, router_jitter_noise=0.1)
    assert "router_jitter_noise is 0.1" in refusal(tmp_path)


def fused_shared_experts(folder, **options):
    llm = engine.start(folder, **options)
    layers = engine.runner_of(llm).model.modules()
    return {
        layer.quant_method.shared is not None for layer in layers if hasattr(layer, "w2_weight")
    }


@pytest.mark.parametrize(
    ("family", "format_", "settings"),
    [
        ("glm4_moe", AWQ, GLM),
        ("glm4_moe_lite", GPTQ, DEEPSEEK | {"routed_scaling_factor": 2.5, "n_shared_experts": 2}),
    ],
)
def test_a_shared_expert_runs_with_the_others(tmp_path, family, format_, settings):
    reference = write_model(tmp_path, family, format_, **settings)
    assert in_fork(fused_shared_experts, tmp_path) == {True}
    assert_agrees(tmp_path, reference, "exact")
    assert_agrees(tmp_path, reference, "exact", tensor_parallel_size=2)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_a_router_that_is_stored_packed(tmp_path, family):
    reference = write_model(
        tmp_path, family, COMPRESSED, lambda name: "layers" in name, **WIDE_EXPERTS
    )
    assert_agrees(tmp_path, reference, "exact")


@pytest.mark.parametrize("format_", [None, BLOCK_FP8], ids=["16-bit", "fp8"])
def test_stacked_experts(tmp_path, format_):
    reference = write_model(tmp_path, "qwen3_moe", format_, **WIDE_EXPERTS)
    edit_tensors(tmp_path, stack_experts)
    assert_agrees(tmp_path, reference, "exact", lowbit={"weights": "keep"})


def test_stacked_scales_that_span_the_gate_and_up_are_refused(tmp_path):
    write_model(tmp_path, "qwen3_moe", BLOCK_FP8, **WIDE_EXPERTS | {"moe_intermediate_size": 208})
    edit_tensors(tmp_path, stack_experts)
    assert "a block that spans the gate and up" in refusal(tmp_path)


def test_a_missing_expert_is_named(tmp_path):
    name = "model.layers.1.mlp.experts.2.up_proj"
    write_model(tmp_path, "qwen3_moe", AWQ, **WIDE_EXPERTS)
    edit_tensors(tmp_path, lambda tensors: tensors.pop(f"{name}.qzeros"))
    assert f"{name}.qzeros is missing" in refusal(tmp_path)


@pytest.mark.parametrize("format_", [None, GPTQ], ids=["rounded", "gptq"])
def test_dummy_weights_give_finite_outputs(tmp_path, format_):
    write_model(tmp_path, "qwen3_moe", format_, **WIDE_EXPERTS)
    (tmp_path / "model.safetensors").unlink()
    assert torch.from_numpy(in_fork(dummy_logprobs, tmp_path)).isfinite().all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"architectures": ["Glm4MoeLiteForCausalLM"], "index_topk": 64},
            "on a CPU: it uses another sparse attention",
        ),
        (
            {"architectures": ["Mamba2ForCausalLM"]},
            "cannot run Mamba2ForCausalLM on a CPU: it uses recurrent",
        ),
    ],
)
def test_an_architecture_that_cannot_run_is_refused_by_name(tmp_path, changes, message):
    write_model(tmp_path, "deepseek_v3", **DEEPSEEK)
    edit_config(tmp_path, **changes)
    assert re.search(message, refusal(tmp_path))
