"""Lone torchao files through the engine. Those of the real library are among the references."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.engine import assert_agrees, refusal
from tests.support.models import edit_config, write_model
from tests.support.torchao_files import save_torchao


@pytest.fixture
def write(tmp_path):
    def write(family, is_fp8, has_scale=lambda name: True, **settings):
        tokens = write_model(tmp_path / "source", family, **settings)["input_ids"]
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "source", dtype=torch.float32)
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
        layers = [
            name
            for name, layer in model.named_modules()
            if isinstance(layer, torch.nn.Linear) and is_fp8(name)
        ]
        scales = {name: 0.05 for name in layers if has_scale(name)}
        file = save_torchao(tmp_path / "model.pt", model, layers, act_scales=scales)
        (tmp_path / "source" / "model.safetensors").unlink()
        with torch.no_grad():
            return file, {"input_ids": tokens, "logits": model(tokens[None]).logits[0]}

    return write


@pytest.mark.parametrize("head_is_fp8", [True, False])
def test_a_tied_config_named_by_flag_and_layers_without_scales(write, tmp_path, head_is_fp8):
    file, reference = write(
        "qwen3",
        is_fp8=lambda name: "v_proj" not in name and (head_is_fp8 or name != "lm_head"),
        has_scale=lambda name: "k_proj" not in name,
        tie_word_embeddings=True,
    )
    edit_config(tmp_path / "source", quantization_config={"quant_method": "torchao"})
    assert_agrees(file, reference, "exact", hf_config_path=str(tmp_path / "source"))


def test_what_is_missing_beside_the_file_is_named(write, tmp_path):
    file, _ = write("llama", lambda name: "proj" in name)
    assert "no config.json beside it. Name one with --hf-config-path" in refusal(file)
    (tmp_path / "source" / "config.json").rename(tmp_path / "config.json")
    assert "no tokenizer beside it. Name one with --tokenizer" in refusal(
        file, skip_tokenizer_init=False
    )
