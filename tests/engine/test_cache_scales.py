"""compressed-tensors checkpoints with scales for the KV cache."""

import logging

import torch

from tests.engine.test_fp8_cache import WORST_WITH_TIES, with_rounded_cache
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
