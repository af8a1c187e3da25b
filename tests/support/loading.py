"""`hf.load_model` beside a reference."""

import torch

from tests.support.engine import assert_close
from vllm_plugin_lowbit import hf


def assert_loads(path, reference, mode="exact"):
    model = hf.load_model(path, activations="float" if mode == "exact" else "auto")
    with torch.no_grad():
        logits = model(reference["input_ids"][None]).logits[0]
    assert_close(logits, reference["logits"], mode)
    return model
