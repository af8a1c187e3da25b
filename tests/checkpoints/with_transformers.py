"""Writes the plain and bitsandbytes checkpoints here with transformers 5.25 and bitsandbytes 0.51.

    python -m tests.checkpoints.with_transformers

A reference is the model in fp32, with bitsandbytes' own decoding of what it stored.
"""

import torch
from bitsandbytes.functional import dequantize_4bit
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.checkpoints.sources import SOURCE, new_model, save_reference
from tests.support.references import CHECKPOINTS

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


def save(name, model):
    model.save_pretrained(CHECKPOINTS / name)
    (CHECKPOINTS / name / "generation_config.json").unlink()


def write_plain(name):
    model = new_model(dtype=torch.bfloat16)
    save(name, model)
    save_reference(name, model.float())


def write_nf4(name):
    decoded = new_model(dtype=torch.bfloat16).float()
    model = AutoModelForCausalLM.from_pretrained(
        SOURCE.name, dtype=torch.float32, quantization_config=BitsAndBytesConfig(**NF4)
    )
    save(name, model)
    for key, layer in model.named_modules():
        if key.endswith("_proj"):
            values = dequantize_4bit(layer.weight.data, layer.weight.quant_state)
            decoded.get_submodule(key).weight.data = values
    save_reference(name, decoded)


if __name__ == "__main__":
    write_plain("plain-bf16")
    write_nf4("bitsandbytes-nf4")
