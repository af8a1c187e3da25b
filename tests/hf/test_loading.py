"""`hf.load_model`: the right logits from every checkpoint, or an error that names the cause."""

import copy
import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import writers
from tests.support.engine import MODES
from tests.support.families import OLDER, WIDE_EXPERTS
from tests.support.gguf_families import FAMILIES as GGUF_FAMILIES
from tests.support.gguf_files import write_gguf
from tests.support.loading import assert_loads
from tests.support.models import (
    AWQ,
    BLOCK_FP8,
    COMPRESSED,
    DEEPSEEK,
    edit_config,
    edit_tensors,
    stack_experts,
    write_model,
)
from tests.support.references import EXTRAS, NAMES, reference_checkpoint
from tests.support.weights import integers
from vllm_plugin_lowbit import hf
from vllm_plugin_lowbit.formats import CheckpointError
from vllm_plugin_lowbit.hf.layers import PackedModule

Q = "model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", NAMES + EXTRAS)
def test_reference_checkpoints(name, mode):
    model = assert_loads(*reference_checkpoint(name), mode)
    assert model.dtype == torch.float32
    is_packed = any(isinstance(layer, PackedModule) for layer in model.modules())
    assert is_packed == (not name.startswith("plain"))
    assert not [name for name, _ in model.named_parameters() if ".experts." in name]


@pytest.mark.parametrize("case", OLDER)
def test_other_families(tmp_path, case):
    family, format_, settings = OLDER[case]
    assert_loads(tmp_path, write_model(tmp_path, family, format_, **settings))


@pytest.mark.parametrize("family", ["llama 3", "qwen3-moe", "gemma3", "phi3, long rope"])
def test_a_tied_gguf_keeps_one_packed_table_and_generates(tmp_path, family):
    family, settings = GGUF_FAMILIES[family]
    reference = write_gguf(tmp_path / "m.gguf", family, tie_word_embeddings=True, **settings)
    model = assert_loads(tmp_path / "m.gguf", reference)
    model.tie_weights()
    assert model.lm_head.data is model.get_input_embeddings().data
    assert all(parameter.dim() == 1 for parameter in model.parameters())
    tokens = copy.deepcopy(model).generate(reference["input_ids"][None], max_new_tokens=2)
    assert tokens[0, len(reference["input_ids"])] == reference["logits"][-1].argmax()


@pytest.mark.parametrize("format_", [None, BLOCK_FP8], ids=["16-bit", "fp8"])
def test_stacked_experts_are_packed(tmp_path, format_):
    reference = write_model(tmp_path, "qwen3_moe", format_, **WIDE_EXPERTS)
    edit_tensors(tmp_path, stack_experts)
    assert isinstance(assert_loads(tmp_path, reference).model.layers[0].mlp.experts, PackedModule)
    edit_tensors(
        tmp_path,
        lambda t: t.pop("model.layers.0.mlp.experts.down_proj" + "_scale_inv" * bool(format_)),
    )
    with pytest.raises(CheckpointError, match=r"experts\.0\.down_proj\.weight\w* is missing"):
        hf.load_model(tmp_path)


def test_kimis_name_and_a_layer_for_drafting(tmp_path):
    reference = write_model(tmp_path, "deepseek_v3", BLOCK_FP8, **DEEPSEEK)
    edit_config(tmp_path, model_type="kimi_k2", num_nextn_predict_layers=1)
    edit_tensors(tmp_path, lambda t: t.update({"model.layers.2.enorm.weight": torch.ones(128)}))
    assert_loads(tmp_path, reference)


def test_a_configs_rules_see_the_checkpoints_own_names(tmp_path):
    group = writers.config_group(symmetric=False) | {"targets": ["re:.*block_sparse_moe.*"]}
    other = writers.config_group(bits=8) | {"targets": ["re:.*self_attn.*"]}
    format_ = writers.compressed_config(group, other), COMPRESSED[1]
    assert_loads(
        tmp_path, write_model(tmp_path, "mixtral", format_, lambda n: "block_" in n, **WIDE_EXPERTS)
    )


@pytest.mark.parametrize("shift", [0, 1])
def test_a_stored_head_is_tied_only_if_it_equals_the_embedding(tmp_path, shift):
    write_model(tmp_path, "llama", AWQ, tie_word_embeddings=True)
    edit_tensors(
        tmp_path, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"] + shift})
    )
    model = hf.load_model(tmp_path)
    model.tie_weights()
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (shift == 0)


def test_shards_an_old_config_and_leftovers(tmp_path):
    reference = write_model(tmp_path, "llama", AWQ)
    edit_config(tmp_path, quantization_config=None)
    (tmp_path / "quant_config.json").write_text(json.dumps(AWQ[0]))
    tensors = load_file((tmp_path / "model.safetensors").rename(tmp_path / "stale.safetensors"))
    tensors |= {f"{Q}.bias": torch.zeros(128), "model.layers.0.self_attn.k_scale": torch.ones(1)}
    places = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for file in set(places.values()):
        save_file(
            {name: tensors[name] for name in tensors if places[name] == file}, tmp_path / file
        )
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert_loads(tmp_path, reference)
    (tmp_path / "part-1.safetensors").unlink()
    with pytest.raises(CheckpointError, match=r"lists part-1\.safetensors, which is missing"):
        hf.load_model(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(f"{Q}.scales"), f"{Q}.scales is missing"),
        (lambda t: t.pop("model.norm.weight"), "model.norm.weight is missing"),
        (lambda t: t.pop("lm_head.weight"), "lm_head.weight is missing"),
        (lambda t: t["model.norm.weight"].fill_(torch.nan), "not finite"),
        (lambda t: t.update({"model.norm.weight": torch.ones(1)}), r"is torch.float32 \[1\], but"),
        (lambda t: t.update({f"{Q}.bias": torch.ones(128)}), f"{Q}.bias has no place"),
        (lambda t: t.update({"model.layers.2.x": torch.ones(1)}), "layers.2.x has no place"),
    ],
)
def test_damage_is_named(tmp_path, change, message):
    write_model(tmp_path, "llama", AWQ)
    edit_tensors(tmp_path, change)
    with pytest.raises(CheckpointError, match=message):
        hf.load_model(tmp_path)


def test_a_ggufs_sampling_defaults_are_the_models(tmp_path):
    write_gguf(tmp_path / "m.gguf", metadata={"general.sampling.temp": 0.6})
    generation = hf.load_model(tmp_path / "m.gguf").generation_config
    assert (generation.do_sample, generation.temperature) == (True, 0.6)


def test_saving_the_base_model_is_refused(tmp_path):
    write_model(tmp_path, "llama", AWQ)
    with pytest.raises(RuntimeError, match="Packed weights cannot be saved"):
        hf.load_model(tmp_path).save_pretrained(tmp_path / "copy")


def test_a_layers_weight_reads_like_a_copy():
    source = integers(40, 64)
    layer, dense = hf.PackedLinear(source), source.dequantize()
    assert torch.equal(layer.weight, dense)
    assert torch.equal(layer.weight[3:37], dense[3:37])
    assert layer.weight.data.numpy().tolist() == dense.tolist()
    own = layer.weight.clone()
    own -= dense
    assert not own[:5].any()
    assert torch.equal(layer.weight, dense)
    with pytest.raises(RuntimeError, match="cannot be changed"):
        layer.weight.data[0] = 0


def test_vllm_is_not_imported(tmp_path):
    write_gguf(tmp_path / "m.gguf", "llama")
    script = "import sys; from vllm_plugin_lowbit import hf; hf.load_model(sys.argv[1])"
    check = "sys.exit('vllm' in sys.modules)"
    subprocess.run([sys.executable, "-c", f"{script}; {check}", tmp_path / "m.gguf"], check=True)
