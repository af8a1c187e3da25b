"""Llama 4, whose tensors vLLM's own code rearranges."""

import pytest
import torch

from tests.support.engine import assert_agrees, refusal
from tests.support.models import AWQ, edit_config, edit_tensors, logits_of, write_model

pytestmark = pytest.mark.each_vllm

# The prompt spans three chunks, and the temperature of the last layer rises several times.
LLAMA_4 = {
    **{"num_local_experts": 4, "interleave_moe_layer_step": 2, "intermediate_size_mlp": 64},
    **{"num_hidden_layers": 4, "attention_chunk_size": 32, "floor_scale": 8, "attn_scale": 0.5},
    "length": 80,
}


def test_as_transformers_saves_it(tmp_path):
    reference = write_model(tmp_path, "llama4_text", **LLAMA_4)
    assert_agrees(tmp_path, reference, "exact", {"weights": "keep"}, max_num_batched_tokens=50)
    name = "model.layers.1.feed_forward.experts.down_proj"
    edit_tensors(tmp_path, lambda tensors: tensors.update({name: tensors[name][:3]}))
    assert f"{name} has shape [3, 192, 128]" in refusal(tmp_path)


@pytest.mark.slow
def test_stacked_experts_in_fp8_with_modelopts_one_scale_for_all(tmp_path):
    tokens, stacks = write_model(tmp_path, "llama4_text", **LLAMA_4)["input_ids"], {}

    def round_stacks(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            stacks[name] = (tensors[name] * 64).to(torch.float8_e4m3fn)
            stacks[f"{name}_weight_scale"] = torch.tensor(1 / 64)
            stacks[f"{name}_input_scale"] = torch.tensor(0.1)
            tensors[name] = stacks[name].half() / 64

    edit_tensors(tmp_path, round_stacks)
    reference = {"input_ids": tokens, "logits": logits_of(tmp_path, tokens)}
    edit_tensors(tmp_path, lambda tensors: tensors.update(stacks))
    edit_config(tmp_path, quantization_config={"quant_method": "modelopt", "quant_algo": "FP8"})
    assert_agrees(tmp_path, reference, "exact")


@pytest.mark.slow
def test_queries_and_keys_in_a_format_that_vllm_would_not_reorder(tmp_path):
    reference = write_model(tmp_path, "llama4_text", AWQ, **LLAMA_4)
    assert_agrees(tmp_path, reference, "exact")
