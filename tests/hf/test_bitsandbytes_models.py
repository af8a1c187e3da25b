"""Checkpoints that transformers and bitsandbytes save."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.support.models import write_model
from vllm_plugin_lowbit import hf


def decoded(layer):
    from bitsandbytes.functional import dequantize_4bit, int8_vectorwise_dequant

    if layer.weight.dtype == torch.int8:
        return int8_vectorwise_dequant(layer.weight.data, layer.weight.SCB)
    return dequantize_4bit(layer.weight.data, layer.weight.quant_state)


def gradients(model, tokens):
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    model(tokens, labels=tokens).loss.backward()
    return {name: each.grad for name, each in model.named_parameters() if each.requires_grad}


@pytest.mark.filterwarnings("error:lowbit does not read")
@pytest.mark.parametrize(
    "settings",
    [
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
        {"load_in_8bit": True},
    ],
)
def test_lora_gets_the_gradients_of_the_decoded_model(tmp_path, settings):
    tokens = write_model(tmp_path)["input_ids"][None]
    dense = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    quantized = AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=torch.float32, quantization_config=BitsAndBytesConfig(**settings)
    )
    quantized.save_pretrained(tmp_path / "quantized")
    for name, layer in quantized.named_modules():
        if name.endswith("_proj"):
            dense.get_submodule(name).weight.data = decoded(layer)
    ours = hf.load_model(tmp_path / "quantized", activations="float")
    assert isinstance(ours.model.layers[0].mlp.up_proj, hf.PackedLinear)
    actual, expected = gradients(ours, tokens), gradients(dense, tokens)
    assert actual.keys() == expected.keys()
    for name, gradient in expected.items():
        assert (actual[name] - gradient).norm() < 1e-4 * gradient.norm()
