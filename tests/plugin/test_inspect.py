"""`lowbit inspect` beside what the engine really does."""

import json

import pytest
import torch

from tests.support import engine
from tests.support.engine import in_fork, refusal
from tests.support.families import OLDER, RECENT
from tests.support.models import AWQ, DEEPSEEK, edit_config, edit_tensors, write_model
from tests.support.references import EXTRAS, NAMES, reference_checkpoint
from vllm_plugin_lowbit import host
from vllm_plugin_lowbit.cli import main

Q = "model.layers.0.self_attn.q_proj"
MODELS = {name: RECENT[name] for name in ("qwen3.5", "gemma4", "gemma4-moe")} | {
    "deepseek": ("deepseek_v3", DEEPSEEK),
    "falcon": ("falcon", OLDER["falcon, heads reordered on load"][2]),
}


@pytest.fixture
def report(capsys):
    def report(model, *flags, status=0):
        capsys.readouterr()
        assert main(["inspect", str(model), "--json", *flags]) == status
        return json.loads(capsys.readouterr().out)

    return report


@pytest.mark.parametrize("name", NAMES + EXTRAS)
def test_reference_checkpoints(report, name):
    groups = report(reference_checkpoint(name)[0])["layer_groups"]
    assert any("CPU kernel" in group["kernel"] for group in groups)


def test_the_table(tmp_path, capsys):
    write_model(tmp_path, format_=AWQ, hidden_size=512)
    assert main(["inspect", str(tmp_path)]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    (row,) = (line for line in lines if "gate_proj" in line)
    assert lines[0] == "llama, in the format awq"
    assert row.startswith("model.layers.*.mlp.gate_proj 2 int4 g32 asymmetric 4.")
    assert row.endswith("CPU kernel with int8 activations")
    assert "Tensor-parallel sizes: 1, 2, 4" in lines


def what_the_engine_holds(folder):
    llm = engine.start(folder)
    runner, sizes = engine.runner_of(llm), {"token": 0, "sequence": 0}
    for layer in runner.vllm_config.compilation_config.static_forward_context.values():
        cache = getattr(layer, "kv_cache", None)
        if isinstance(cache, tuple | list):
            sizes["sequence"] += sum(state[0].nbytes for state in cache)
        elif cache is not None and not getattr(layer, "kv_sharing_target_layer_name", None):
            sizes["token"] += cache[0].nbytes // cache.shape[-2]
    methods = {getattr(layer, "quant_method", None) for layer in runner.model.modules()}
    packed = [
        w.data for m in methods for w in getattr(m, "weights", ()) or getattr(m, "stacks", ())
    ]
    return sizes, sum(tensor.nbytes for tensor in (*packed, *runner.model.parameters()))


@pytest.mark.parametrize("name", MODELS)
def test_the_memory_is_the_engines(report, tmp_path, name):
    write_model(tmp_path, MODELS[name][0], **MODELS[name][1] | {"vocab_size": 192})
    found, (sizes, weights) = report(tmp_path), in_fork(what_the_engine_holds, tmp_path)
    assert found["cache_bytes_per_1000_tokens"] == 1000 * sizes["token"]
    assert found["state_bytes_per_sequence"] == sizes["sequence"]
    assert found["weight_bytes"] == pytest.approx(weights, rel=0.02)


def test_rounding_and_too_little_memory(report, tmp_path, monkeypatch):
    write_model(tmp_path)
    kept, rounded = (report(tmp_path, "--weights", each) for each in ("keep", "int4"))
    assert rounded["weight_bytes"] < kept["weight_bytes"] / 1.5
    monkeypatch.setattr(host, "free_memory", lambda: kept["weight_bytes"] - 1)
    assert [report(tmp_path, "--weights", each)["fits"] for each in ("keep", "int4")] == [0, 1]


@pytest.mark.parametrize(
    "damage",
    [
        lambda tensors: tensors.pop(f"{Q}.scales"),
        lambda tensors: tensors[f"{Q}.scales"].fill_(torch.nan),
        lambda tensors: tensors.update({f"{Q}.qzeros": tensors[f"{Q}.qzeros"][:1]}),
    ],
)
def test_damage_gets_the_loaders_message(report, tmp_path, damage):
    write_model(tmp_path, format_=AWQ)
    edit_tensors(tmp_path, damage)
    assert report(tmp_path, status=1)["error"] == refusal(tmp_path)


def test_names_from_a_file_stay_plain_text(tmp_path, capsys):
    write_model(tmp_path)
    edit_tensors(tmp_path, lambda t: t.update({"[red]\x1b[2J\u202e.weight": torch.ones(1)}))
    assert main(["inspect", str(tmp_path)]) == 1
    assert "[red]\\x1b[2J\\u202e.weight has no place" in capsys.readouterr().err
    edit_config(tmp_path, model_type="\x1b]0;x\x07")
    assert main(["inspect", str(tmp_path)]) == 1
    assert "\x1b" not in "".join(capsys.readouterr())
