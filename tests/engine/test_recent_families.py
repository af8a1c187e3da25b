"""The recent families against transformers, and from GGUF also against llama.cpp."""

import pytest
import torch

from tests.support import engine
from tests.support.engine import assert_agrees, dummy_logprobs, in_fork, refusal
from tests.support.families import CONVERTED, GPT_OSS, RECENT
from tests.support.loading import assert_loads
from tests.support.models import COMPRESSED, edit_config, edit_tensors, logits_of, write_model
from tests.support.references import reference_checkpoint

every_family = pytest.mark.parametrize("name", RECENT)


@every_family
def test_unquantized_and_rounded_on_load(tmp_path, name):
    family, settings = RECENT[name]
    reference = write_model(tmp_path, family, **settings)
    assert_agrees(tmp_path, reference, "exact", lowbit={"weights": "keep"}, enforce_eager=True)
    assert_agrees(tmp_path, reference, "default")
    assert_loads(tmp_path, reference)


@every_family
def test_int4(tmp_path, name):
    reference = write_model(tmp_path, RECENT[name][0], COMPRESSED, **RECENT[name][1])
    assert_agrees(tmp_path, reference, "exact")
    assert_loads(tmp_path, reference)


@pytest.mark.each_vllm
def test_vllms_own_way_to_skip_the_layers_that_share_keys_changes_nothing(tmp_path):
    reference = write_model(tmp_path, RECENT["gemma4"][0], COMPRESSED, **RECENT["gemma4"][1])
    assert_agrees(tmp_path, reference, "exact", kv_sharing_fast_prefill=True)


@pytest.mark.parametrize("name", ["glm4-moe", "minimax-m2"])
def test_a_large_mixture_in_int4(tmp_path, name):
    reference = write_model(tmp_path, CONVERTED[name][0], COMPRESSED, **CONVERTED[name][1])
    assert_agrees(tmp_path, reference, "exact")
    assert_loads(tmp_path, reference)


@pytest.mark.parametrize("name", RECENT | CONVERTED)
def test_a_file_from_llama_cpps_own_converter(name):
    file, reference = reference_checkpoint(f"gguf-{name}")
    assert engine.error(reference["llama_cpp_logits"], reference["logits"]) < 0.04
    assert_agrees(file, reference | {"logits": reference["llama_cpp_logits"]}, "default")


def write_mxfp4(folder):
    """Random codes, large enough to be clamped. transformers says what they mean."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tokens, packed = write_model(folder, "gpt_oss", **GPT_OSS)["input_ids"], {}

    def replace_values(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, columns, rows = tensors[name].shape
            blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
            scales = torch.randint(119, 126, blocks.shape[:3], dtype=torch.uint8)
            tensors[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            packed.update({f"{name}_blocks": blocks, f"{name}_scales": scales})

    def replace_tensors(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            del tensors[name]
        tensors.update(packed)

    edit_tensors(folder, replace_values)
    logits = logits_of(folder, tokens)
    edit_tensors(folder, replace_tensors)
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    return {"input_ids": tokens, "logits": logits}


@pytest.mark.parametrize("options", [{"quantization": None}, {"tensor_parallel_size": 2}], ids=str)
def test_gpt_oss_in_its_own_mxfp4(tmp_path, options):
    reference = write_mxfp4(tmp_path)
    assert_agrees(tmp_path, reference, "exact", **options)
    assert_loads(tmp_path, reference)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("model.layers.1.mlp.experts.down_proj_bias"), "down_proj.bias is missing"),
        (lambda t: t.pop("model.layers.1.self_attn.sinks"), "sinks"),
        (lambda t: t.update({"model.layers.0.mlp.extra": torch.ones(2)}), "mlp.extra"),
    ],
)
def test_a_damaged_gpt_oss_is_refused(tmp_path, change, message):
    write_mxfp4(tmp_path)
    edit_tensors(tmp_path, change)
    assert message in refusal(tmp_path)


def test_gpt_oss_with_dummy_weights(tmp_path):
    write_mxfp4(tmp_path)
    assert torch.from_numpy(in_fork(dummy_logprobs, tmp_path)).isfinite().all()
