"""`lowbit export` to compressed-tensors, read back by transformers and by lowbit."""

import json

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import engine
from tests.support.adapters import write_adapter
from tests.support.commands import exact_logits, lowbit
from tests.support.engine import in_fork
from tests.support.families import EXPERTS, NO_GROUPS, RECENT
from tests.support.models import DEEPSEEK, edit_tensors, logits_of, stack_experts, write_model
from tests.support.references import reference_checkpoint
from tests.support.stock_schemes import assert_stock_vllm_agrees
from tests.support.vision_models import FAMILIES as VISION
from tests.support.vision_models import byte_tokenizer, write_vision_model
from vllm_plugin_lowbit import hf, kernels
from vllm_plugin_lowbit.checkpoint import folder_writer
from vllm_plugin_lowbit.hf.layers import PackedMatrix

ROUNDINGS = ["int8", "int4", "fp8"]
# No group divides these, as none of 128 divides SmolLM2's 576.
ODD = {"hidden_size": 192, "intermediate_size": 208, "head_dim": 24, "tie_word_embeddings": True}
MODELS = {
    "odd": ("qwen2", ODD),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "deepseek": ("deepseek_v3", DEEPSEEK),
    **{name: RECENT[name] for name in ("qwen3.5-moe", "gemma4-moe")},
}


def write(folder, name):
    family, settings = MODELS[name]
    return write_model(folder, family, **settings)["input_ids"]


def packed_bytes(model):
    return {name: data for name, data in model.named_buffers() if name.endswith("data")}


def assert_transformers_agrees(out, said, tokens, expected, dtype=torch.float32, limit=0.005):
    """It multiplies some codes by their scales in 16 bits. An export says if it cannot load."""
    try:
        model, notes = AutoModelForCausalLM.from_pretrained(
            out, dtype=dtype, attn_implementation="eager", output_loading_info=True
        )
    except (AttributeError, RuntimeError) as error:
        notes = {"error": error}
    assert any(notes.values()) == ("cannot load it" in said), notes
    if not any(notes.values()):
        assert engine.error(model(tokens[None]).logits[0].detach().float(), expected) < limit


@pytest.mark.parametrize("weights", ROUNDINGS)
@pytest.mark.parametrize("name", MODELS)
def test_transformers_gives_our_logits_and_we_get_the_same_bits(tmp_path, name, weights):
    source, out = tmp_path / "model", tmp_path / "out"
    tokens = write(source, name)
    said = lowbit("export", source, out, "--weights", weights)
    exported, on_load = hf.load_model(out), hf.load_model(source, weights=weights)
    assert packed_bytes(exported)
    torch.testing.assert_close(packed_bytes(exported), packed_bytes(on_load), rtol=0, atol=0)
    if name == "odd" or (weights == "int8" and name != "gemma4-moe"):
        assert "cannot" not in said
    assert_transformers_agrees(out, said, tokens, exact_logits(source, tokens, weights=weights))
    assert_stock_vllm_agrees(out, said)


def served(model, tokens, options):
    return engine.prefill_logprobs(engine.start(model, **options), tokens).numpy()


def assert_served_alike(source, out, weights, tokens, **options):
    lowbit("export", source, out, "--weights", weights)
    on_load = in_fork(served, source, tokens, options | {"lowbit": {"weights": weights}})
    assert (in_fork(served, out, tokens, options) == on_load).all()


@pytest.mark.parametrize(
    ("name", "weights"), [("odd", "int8"), ("odd", "fp8"), ("deepseek", "int4")]
)
def test_the_engine_gives_the_same_bits_as_when_it_rounds(tmp_path, name, weights):
    tokens = write(tmp_path / "model", name).tolist()
    assert_served_alike(tmp_path / "model", tmp_path / "out", weights, tokens)


@pytest.mark.parametrize("family", VISION)
def test_a_tower_is_rounded_as_on_load(tmp_path, family):
    source, out = tmp_path / "model", tmp_path / "out"
    write_vision_model(source, family)
    assert_served_alike(source, out, "int4", list(range(5, 20)), skip_tokenizer_init=False)
    exported, on_load = hf.load_model(out), hf.load_model(source, weights="int4")
    torch.testing.assert_close(packed_bytes(exported), packed_bytes(on_load), rtol=0, atol=0)
    assert {layer.scheme[:4] for layer in exported.modules() if hasattr(layer, "scheme")} == {
        "int4",
        "int8",
    }


@pytest.mark.parametrize("name", ["qwen3.5-moe", "gpt2"])
def test_training_sees_the_weights_that_the_engine_rounds(tmp_path, name):
    family, settings = (MODELS | {"gpt2": ("gpt2", NO_GROUPS)})[name]
    tokens = write_model(tmp_path, family, **settings)["input_ids"]
    reference = {"input_ids": tokens, "logits": exact_logits(tmp_path, tokens, weights="int4")}
    engine.assert_agrees(tmp_path, reference, "exact", {"weights": "int4"})


def test_shards_stacked_experts_and_the_files_beside_them(tmp_path, monkeypatch):
    source, out = tmp_path / "model", tmp_path / "out"
    tokens = write_model(source, "qwen3_moe", **EXPERTS)["input_ids"]
    edit_tensors(source, stack_experts)
    byte_tokenizer({}).save_pretrained(source)
    (source / "LICENSE").write_text("Free")
    monkeypatch.setattr(folder_writer, "SHARD_BYTES", 100_000)
    assert "x int8" in lowbit("export", source, out)
    assert len(json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]) > 50
    assert AutoTokenizer.from_pretrained(out).encode("Hi") == byte_tokenizer({}).encode("Hi")
    assert (out / "LICENSE").read_text() == "Free"
    assert len({file.stat().st_mode for file in out.iterdir()}) == 1
    assert torch.equal(exact_logits(out, tokens), exact_logits(source, tokens, weights="int8"))


def matrices_of(folder):
    return {
        name: kernels.dequantize(layer.packed) if isinstance(layer, PackedMatrix) else layer.weight
        for name, layer in hf.load_model(folder).named_modules()
        if isinstance(layer, torch.nn.Linear | torch.nn.Embedding)
    }


SOURCES = [
    *("auto-round-awq", "awq-qwen3moe-g128", "bitsandbytes-nf4", "ct-mxfp4a16", "ct-w8a8"),
    *("fp8-block-qwen3-odd-blocks", "gptq-4bit-g64-descact", "mlx-deepseek", "modelopt-fp8"),
    *("modelopt-nvfp4", "torchao015-e5m2"),
]


@pytest.mark.parametrize("name", SOURCES)
def test_a_merge_keeps_the_values_of_the_other_matrices(tmp_path, name):
    model, reference = reference_checkpoint(name)
    tokens, adapter, out = reference["input_ids"], tmp_path / "adapter", tmp_path / "out"
    adapted = write_adapter(model, adapter, tokens, target_modules=["o_proj"])
    said = lowbit("export", model, out, "--adapter", adapter)
    ours = exact_logits(out, tokens)
    assert engine.error(ours, adapted) < min(0.04, engine.error(reference["logits"], adapted) / 3)
    before, after = matrices_of(model), matrices_of(out)
    for layer in (each for each in before if not each.endswith("o_proj")):
        torch.testing.assert_close(after[layer], before[layer], rtol=3e-7, atol=0)
    is_fp4 = "fp4-pack" in (out / "config.json").read_text()  # transformers decodes it to bf16.
    assert_transformers_agrees(out, said, tokens, ours, *(torch.bfloat16, 0.04) * is_fp4)
    assert_stock_vllm_agrees(out, said)


@pytest.mark.parametrize("name", ["mixtral", "gemma4-moe"])
def test_experts_keep_their_floats_whether_they_are_stacked_or_not(tmp_path, name):
    source, adapter, out = (tmp_path / name for name in ("model", "adapter", "out"))
    tokens = write(source, name)
    adapted = write_adapter(source, adapter, tokens, target_modules=["o_proj"])
    lowbit("export", source, out, "--adapter", adapter)
    assert engine.error(logits_of(out, tokens), adapted) < 0.04
    engine.assert_agrees(out, {"input_ids": tokens, "logits": exact_logits(out, tokens)}, "exact")


@pytest.mark.filterwarnings("ignore:.*(tie|embedding)")
@pytest.mark.parametrize("targets", [["lm_head"], ["embed_tokens", "up_proj"]])
def test_an_adapter_on_one_of_two_tied_matrices_unties_them(tmp_path, targets):
    source, adapter, out = (tmp_path / name for name in ("model", "adapter", "out"))
    tokens = write(source, "odd")
    patterns = {"rank_pattern": {"1.mlp.up_proj": 2}, "alpha_pattern": {"up_proj": 3}}
    adapted = write_adapter(
        source, adapter, tokens, target_modules=targets, use_rslora=True, **patterns
    )
    lowbit("export", source, out, "--adapter", adapter, "--weights", "keep")
    assert engine.error(logits_of(out, tokens), adapted) < 0.005
    assert engine.error(exact_logits(out, tokens), adapted) < 0.005


@pytest.mark.parametrize("name", ["auto-round-awq", "mlx-deepseek"])
def test_what_vllm_fuses_with_an_adapted_matrix_gets_its_scheme(tmp_path, name):
    model, reference = reference_checkpoint(name)
    tokens, adapter, out = reference["input_ids"], tmp_path / "adapter", tmp_path / "out"
    targets = r".*\.(q_proj|v_proj|kv_a_proj_with_mqa|0\.mlp\.up_proj)"
    adapted = write_adapter(model, adapter, tokens, target_modules=targets)
    said = lowbit("export", model, out, "--adapter", adapter)
    assert engine.error(exact_logits(out, tokens), adapted) < 0.04
    assert "without lowbit" not in said
    assert_stock_vllm_agrees(out, said)


@pytest.mark.parametrize(
    ("name", "weights"), [("odd", "int4"), ("odd", "int8"), ("mixtral", "int8")]
)
def test_a_head_is_rounded_as_on_load_and_stays_tied(tmp_path, name, weights):
    source, out = tmp_path / "model", tmp_path / "out"
    tokens = write(source, name)
    said = lowbit("export", source, out, "--weights", weights, "--head", "int8")
    options = {"lowbit": {"weights": weights, "head": "int8"}}
    on_load = in_fork(served, source, tokens.tolist(), options)
    assert (in_fork(served, out, tokens.tolist(), {}) == on_load).all()
    assert (b"lm_head" in (out / "model.safetensors").read_bytes()) == (name != "odd")
    assert_transformers_agrees(out, said, tokens, exact_logits(out, tokens))
    assert_stock_vllm_agrees(out, said)


@pytest.mark.filterwarnings("ignore:.*(tie|embedding)")
@pytest.mark.parametrize("saved", [["lm_head"], ["embed_tokens", "norm", "o_proj"]])
def test_a_merge_holds_the_tensors_that_an_adapter_has_whole(tmp_path, saved):
    source, adapter, out = (tmp_path / name for name in ("model", "adapter", "out"))
    tokens = write(source, "odd")
    config = peft.LoraConfig(target_modules=["down_proj"], modules_to_save=saved)
    model = peft.get_peft_model(
        AutoModelForCausalLM.from_pretrained(source, dtype="float32"), config
    )
    for trained in (each for each in model.parameters() if each.requires_grad):
        trained.data += torch.randn_like(trained) * (trained.std() / 2 + 0.01)
    model.save_pretrained(adapter)
    expected = model(tokens[None]).logits[0].detach()
    lowbit("export", source, out, "--adapter", adapter)
    assert engine.error(exact_logits(out, tokens), expected) < 0.04
    assert engine.error(exact_logits(source, tokens), expected) > 0.2
