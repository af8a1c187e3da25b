"""compressed-tensors checkpoints with scales for the KV cache."""

import json
import logging
import re

import pytest
import torch

from tests.engine.test_fp8_cache import WORST_WITH_TIES, with_rounded_cache
from tests.support.adapters import write_adapter
from tests.support.commands import lowbit
from tests.support.engine import assert_agrees, assert_close, in_fork, prefill_and_decode
from tests.support.loading import assert_loads
from tests.support.models import edit_config, edit_tensors, write_model
from tests.support.writers import compressed_config

BY_HEAD = {"num_bits": 8, "type": "float", "strategy": "attn_head", "symmetric": True}
ATTENTION = {"targets": ["LlamaAttention"], "input_activations": BY_HEAD, "format": "dense"}


def add_scales(folder, **extra):
    scales = {"q": [1.0] * 4, "k": [0.03, 0.02], "v": [0.01, 0.07]}
    stored = {
        f"model.layers.{layer}.self_attn.{part}_scale": torch.tensor(values).view(-1, 1, 1)
        for layer in range(2)
        for part, values in scales.items()
    }
    edit_tensors(folder, lambda tensors: tensors.update(stored))
    config = compressed_config(ATTENTION, format="dense", kv_cache_scheme=BY_HEAD, **extra)
    edit_config(folder, quantization_config=config)


def test_an_fp8_cache_uses_the_largest_scale_of_a_head(tmp_path):
    tokens = write_model(tmp_path)["input_ids"]
    rounded = with_rounded_cache(tmp_path, tokens, torch.float8_e4m3fn, (0.03, 0.07))
    add_scales(tmp_path)
    assert_agrees(tmp_path, rounded, "exact", worst=WORST_WITH_TIES, kv_cache_dtype="fp8")


@pytest.mark.parametrize("writer", ["compressed-tensors", "modelopt"])
def test_a_merge_keeps_the_scales(tmp_path, writer):
    model, adapter, out = (tmp_path / name for name in ("model", "adapter", "out"))
    tokens = write_model(model)["input_ids"]
    write_adapter(model, adapter, tokens)
    lowbit("export", model, tmp_path / "plain", "--adapter", adapter, "--weights", "keep")
    rounded = with_rounded_cache(tmp_path / "plain", tokens, torch.float8_e4m3fn, (0.03, 0.07))
    add_scales(model)
    if writer == "modelopt":
        edit_tensors(model, as_modelopt_names_them)
        settings = {"quant_method": "modelopt", "quant_algo": None, "kv_cache_quant_algo": "FP8"}
        edit_config(model, quantization_config=settings)
    lowbit("export", model, out, "--adapter", adapter, "--weights", "keep")
    scheme = json.loads((out / "config.json").read_text())["quantization_config"]["kv_cache_scheme"]
    assert scheme["strategy"] == ("tensor" if writer == "modelopt" else "attn_head")
    assert_agrees(out, rounded, "exact", worst=WORST_WITH_TIES, kv_cache_dtype="fp8")


def as_modelopt_names_them(tensors):
    for name in [name for name in tensors if name.endswith("_scale")]:
        tensors[re.sub(r"(\w)_scale", r"\1_proj.\1_scale", name)] = tensors.pop(name).max()


def logprobs_and_log(folder, tokens):
    lines = []  # By a filter, since the engine replaces the handlers.
    logging.getLogger("vllm.lowbit").addFilter(lambda record: lines.append(record.getMessage()))
    return prefill_and_decode(folder, tokens.tolist(), dtype="float32"), "\n".join(lines)


def test_unused_scales_and_unknown_keys_are_named_once(tmp_path):
    reference = write_model(tmp_path)
    add_scales(tmp_path, twist=3)
    (prefill, decoded, again), log = in_fork(logprobs_and_log, tmp_path, reference["input_ids"])
    assert_close(prefill, reference["logits"])
    assert_close(decoded, again)
    assert log.count("k_scale and v_scale are unused") == log.count("does not read 'twist'") == 1
    assert_loads(tmp_path, reference)
