"""Writes the W8A8 checkpoints here with llmcompressor 0.15.

    python -m tests.checkpoints.with_llm_compressor

It needs an older transformers than lowbit does, and so an environment of its own. A reference is
the tool's own model, with its weights rounded but not its activations.
"""

import copy

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from transformers import GPT2Tokenizer

from tests.checkpoints.sources import TOKENS, new_model, save_reference
from tests.support.references import CHECKPOINTS

INT8 = {"num_bits": 8, "type": "int", "strategy": "tensor"}
STATIC = {"weights": INT8, "input_activations": INT8 | {"symmetric": False}, "targets": ["Linear"]}
MODELS = {
    "ct-w8a8": {"scheme": "W8A8", "targets": "Linear"},
    "ct-w8a8-static": {"config_groups": {"all": STATIC}},
}


def write(name, settings):
    model, data = new_model(), Dataset.from_dict({"input_ids": [TOKENS.tolist()]})
    recipe = QuantizationModifier(ignore=["lm_head"], **settings)
    loader = torch.utils.data.DataLoader(data.with_format("torch"))
    oneshot(model=model, processor=GPT2Tokenizer(), recipe=recipe, dataset=loader, pipeline="basic")
    weights_only = copy.deepcopy(model)
    for layer in weights_only.modules():
        if hasattr(layer, "quantization_scheme"):
            layer.quantization_scheme.input_activations = None
    model.save_pretrained(CHECKPOINTS / name, save_compressed=True)
    save_reference(name, weights_only)


if __name__ == "__main__":
    for name, settings in MODELS.items():
        write(name, settings)
