"""A model that cannot fit is refused before it is loaded."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.engine import in_fork
from tests.support.families import WIDE_EXPERTS
from tests.support.gguf_files import write_gguf
from tests.support.models import edit_config, edit_tensors, write_model
from vllm_plugin_lowbit import host

MIB = 1 << 20
WIDE = {"intermediate_size": 4096}  # 3 MiB of weights at a byte each, and a little more.


def complaint(model, free, weights="int8", enforce_eager=True, **lowbit):
    from vllm.engine.arg_utils import EngineArgs

    host.free_memory, host.free_swap = lambda: free, lambda: 0
    lowbit["weights"] = weights
    options = {"skip_tokenizer_init": True, "additional_config": {"lowbit": lowbit}}
    options |= {"enforce_eager": enforce_eager, "max_num_batched_tokens": 256}
    try:
        EngineArgs(str(model), quantization="lowbit", **options).create_engine_config()
    except ValueError as error:
        return str(error)
    return ""


@pytest.mark.parametrize(("weights", "size"), [("keep", 6), ("int8", 3), ("int4", 1)])
def test_rounding_counts(tmp_path, weights, size):
    write_model(tmp_path, **WIDE)
    expected = rf"need at least {size}\.\d\d MiB of memory, but {size}\.00 MiB is free"
    assert re.search(expected, in_fork(complaint, tmp_path, size * MIB, weights))
    assert in_fork(complaint, tmp_path, (size + 1) * MIB, weights) == ""


def test_only_a_mixture_may_be_larger_than_memory_with_a_weight_cache(tmp_path):
    write_model(dense := tmp_path / "dense", **WIDE)
    write_model(mixture := tmp_path / "mixture", "qwen3_moe", **WIDE_EXPERTS)
    folder = str(tmp_path / "not" / "yet")
    assert "'weight_cache'" in in_fork(complaint, mixture, MIB // 2)
    assert in_fork(complaint, mixture, MIB // 2, weight_cache=folder) == ""
    assert in_fork(complaint, dense, MIB, weight_cache=folder).endswith("size of any checkpoint.")


def test_every_part_of_a_gguf_counts(tmp_path):
    write_gguf(tmp_path / "m.gguf", split=5, **WIDE)
    assert "need at least 1.7" in in_fork(complaint, min(tmp_path.glob("*.gguf")), MIB)


def test_a_gguf_of_few_bits_needs_no_more_than_its_size(tmp_path):
    file = tmp_path / "m.gguf"
    sizes = {"hidden_size": 256, "intermediate_size": 2048, "head_dim": 64}
    write_gguf(file, kind_of=lambda name: "IQ2_XXS", **sizes)
    assert in_fork(complaint, file, file.stat().st_size) == ""


def test_the_step_plans_buffers_count(tmp_path):
    write_model(tmp_path, **WIDE)
    assert "plan's buffers 8.75 MiB" in in_fork(complaint, tmp_path, 7 * MIB, enforce_eager=False)


def test_a_second_copy_and_drafting_layers_do_not_count(tmp_path):
    write_model(tmp_path, **WIDE)
    edit_config(tmp_path, num_nextn_predict_layers=1)
    spare = torch.zeros(2048, 2048, dtype=torch.half)
    edit_tensors(tmp_path, lambda t: t.update({"model.layers.2.mlp.up_proj.weight": spare}))
    listed = dict.fromkeys(load_file(tmp_path / "model.safetensors"), "model.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": listed}))
    save_file({"layers.0.attention.wq.weight": spare}, tmp_path / "consolidated.safetensors")
    assert in_fork(complaint, tmp_path, 4 * MIB) == ""
