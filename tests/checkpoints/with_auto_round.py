"""Writes the AutoRound checkpoints here with auto-round 0.16.

    python -m tests.checkpoints.with_auto_round

A reference is the tool's own rounded model, before it is packed.
"""

import contextlib
import copy
import shutil
import tempfile
from pathlib import Path

import torch
from auto_round import AutoRound
from transformers import GPT2Tokenizer

from tests.checkpoints.sources import new_model, save_reference
from tests.support.references import CHECKPOINTS

BY_LAYER = {
    "model.layers.0.self_attn.k_proj": {"bits": 8},
    "model.layers.1.self_attn.o_proj": {"bits": 16},
    "down_proj": {"bits": 5, "group_size": 64},
    "lm_head": {"bits": 6},
}
MODELS = {
    "auto-round-gptq": ("auto_round:auto_gptq", {"sym": True, "layer_config": BY_LAYER}),
    "auto-round-exact": ("auto_round", {"sym": False, "bits": 3}),
    "auto-round-awq": (
        "auto_round:auto_awq",
        {"sym": False, "layer_config": {"down_proj": {"bits": 6}}},
    ),
}


def new_tool(settings):
    model = new_model(dtype=torch.float16, intermediate_size=128, vocab_size=224)
    settings = {"group_size": 32, "iters": 0, "disable_opt_rtn": True} | copy.deepcopy(settings)
    return AutoRound(model, GPT2Tokenizer(), device_map="cpu", **settings)


def write(name, packing, settings):
    (CHECKPOINTS / name).mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        new_tool(settings).quantize_and_save(folder, format=packing)
        for file in ("config.json", "model.safetensors"):
            shutil.copy(next(Path(folder).rglob(file)), CHECKPOINTS / name)
        save_reference(name, new_tool(settings).quantize()[0].float())


if __name__ == "__main__":
    for name, arguments in MODELS.items():
        write(name, *arguments)
