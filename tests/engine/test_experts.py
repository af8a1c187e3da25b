"""Mixture-of-experts and latent-attention models beyond the reference checkpoints."""

import re

import pytest
import torch

from tests.support import engine
from tests.support.engine import assert_agrees, dummy_logprobs, in_fork, refusal
from tests.support.families import WIDE_EXPERTS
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


def latent_runs(folder, tokens):
    llm = engine.start(
        folder, **engine.EXACT, max_num_batched_tokens=10, max_num_seqs=2, block_size=16
    )
    chunked = engine.prefill_logprobs(llm, tokens)
    (cached,) = engine.generate(llm, [tokens], max_tokens=1, logprobs=-1)
    layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    widths = {layer.kv_cache.shape[-1] for layer in layers if hasattr(layer, "kv_cache")}
    last = engine.as_tensor(cached.outputs[0].logprobs)
    return chunked.numpy(), last.numpy(), cached.num_cached_tokens, widths


def test_latent_attention_with_chunks_and_a_cached_prefix(tmp_path):
    reference = write_model(tmp_path, "deepseek_v3", BLOCK_FP8, **DEEPSEEK)
    chunked, last, cached_tokens, widths = in_fork(
        latent_runs, tmp_path, reference["input_ids"].tolist()
    )
    engine.assert_close(chunked, reference["logits"])
    engine.assert_close(last, reference["logits"][-1:])
    assert cached_tokens == 16
    assert widths == {DEEPSEEK["kv_lora_rank"] + DEEPSEEK["qk_rope_head_dim"]}


@pytest.mark.parametrize("format_", [None, GPTQ], ids=["rounded", "gptq"])
def test_dummy_weights_give_finite_outputs(tmp_path, format_):
    write_model(tmp_path, "qwen3_moe", format_, **WIDE_EXPERTS)
    (tmp_path / "model.safetensors").unlink()
    assert torch.from_numpy(in_fork(dummy_logprobs, tmp_path)).isfinite().all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {
                "architectures": ["DeepseekV32ForCausalLM"],
                "model_type": "deepseek_v32",
                "index_topk": 64,
            },
            "cannot run DeepseekV32ForCausalLM on a CPU: it uses sparse attention",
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
