"""Every key and tensor of a GGUF file is used, harmless, refused or named."""

import math

import pytest
import torch

from tests.support.engine import error
from tests.support.gguf_families import FAMILIES
from tests.support.gguf_files import write_edited, write_gguf
from tests.support.references import CHECKPOINTS
from vllm_plugin_lowbit import hf
from vllm_plugin_lowbit.checkpoint.gguf.model import GgufModel
from vllm_plugin_lowbit.checkpoint.gguf.sampling import sampling_defaults
from vllm_plugin_lowbit.cli import main
from vllm_plugin_lowbit.formats import CheckpointError

YARN = {"{}.rope.scaling.type": "yarn", "{}.rope.scaling.factor": 4.0}
GAIN = 1 + 0.1 * math.log(4)
OLLAMA = {"{}.rope.freq_base": None, "{}.attention.sliding_window": 16}


@pytest.fixture
def opened(tmp_path):
    return lambda *args, **kwargs: GgufModel(write_edited(tmp_path / "m.gguf", *args, **kwargs))


@pytest.mark.parametrize("file", sorted(CHECKPOINTS.glob("*/*.gguf")), ids=lambda f: f.parts[-2])
def test_files_from_llama_cpps_converter_give_no_warning(file):
    assert GgufModel(file).warning() is None


def test_remarks_and_neutral_values_give_no_warning(opened):
    keys = {
        "general.name": "Tiny",
        "quantize.imatrix.file": "a",
        "{}.vocab_size": 200,
        "{}.expert_count": 0,
        "{}.expert_used_count": 0,
        "{}.attention.causal": True,
        "{}.attention.scale": 32**-0.5,
        "{}.pooling_type": 0,
        "{}.rope.scaling.type": "",
        "{}.rope.scaling.yarn_beta_fast": 0.0,
        "{}.vision.block_count": 2,
        "tokenizer.ggml.add_sep_token": False,
        "tokenizer.ggml.fim_pre_token_id": 3,
        "tokenizer.chat_template.tool_use": "{{ tools }}",
        "general.sampling.mirostat": 0,
    }
    assert opened(keys=keys).warning() is None


@pytest.mark.parametrize(
    "key",
    [
        "llama.attention.brand_new",
        "llama.attention.sliding_window",  # Parsed, but only other families ask for it.
        "llama.full_attention_interval",
        "tokenizer.ggml.brand_new",
        "tokenizer.chat_template.../../a",
        "general.sampling.mirostat",
        "some.fork.rotation",
    ],
)
def test_a_key_that_nothing_reads_is_named(opened, key):
    assert repr(key) in opened(keys={key: 2}).warning()


def test_training_and_inspection_name_it_too(tmp_path, capsys):
    file = write_edited(tmp_path / "m.gguf", keys={"{}.brand_new": 1})
    with pytest.warns(UserWarning, match="llama.brand_new"):
        hf.load_model(file)
    assert main(["inspect", str(file), "--json"]) == 0
    assert "llama.brand_new" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("prism.hadamard.version", 1),
        ("general.type", "adapter"),
        ("llama.attention.causal", False),
        ("llama.pooling_type", 4),
        ("llama.attention.scale", 0.5),
        ("llama.final_logit_softcapping", 30.0),
        ("llama.attention.temperature_scale", 0.5),
        ("llama.attention.rope_pattern", [False]),
        ("llama.rope.scaling.attn_factor", 2.0),
        ("llama.rope.scaling.yarn_log_multiplier", 1.0),
    ],
)
def test_a_key_that_would_change_results_is_refused_on_opening(opened, key, value):
    with pytest.raises(CheckpointError, match=key) as refusal:
        opened(keys={key: value})
    assert "again" not in str(refusal.value)


def test_llama_cannot_rotate_part_of_a_head(opened):
    with pytest.raises(CheckpointError, match="dimension_count = 16"):
        opened(keys={"{}.rope.dimension_count": 16})


def test_a_model_for_embeddings_gives_no_text(opened):
    with pytest.raises(CheckpointError, match=r"pooling_type = 3.*--runner pooling"):
        opened(keys={"{}.pooling_type": 3}).config(is_replaced=True)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"{}.rope.scaling.attn_factor": 2.0}, {"attention_factor": 2 * GAIN}),
        ({"{}.rope.scaling.yarn_attn_factor": 1 / GAIN}, {"attention_factor": None}),
        ({"{}.rope.scaling.beta_fast": 64.0}, {"beta_fast": 64}),
        ({"{}.rope.scaling.mscale_all_dim": 0.5}, {"mscale": 1, "mscale_all_dim": 0.5}),
    ],
)
def test_yarns_keys(opened, keys, expected):
    found = opened(keys=YARN | keys).config()["rope_parameters"]
    assert {key: found.get(key) for key in expected} == pytest.approx(expected)


def test_a_linear_factor_applies_beside_stored_ones(opened):
    keys, tensors = {"{}.rope.scaling.factor": 2.0}, {"rope_freqs.weight": torch.full([16], 3.0)}
    assert opened("llama", keys, tensors).config()["rope_parameters"]["long_factor"] == [6] * 16
    with pytest.raises(CheckpointError, match="two kinds of RoPE scaling"):
        opened("llama", YARN, tensors)


@pytest.mark.parametrize(
    ("layers", "keys", "factor", "cap"),
    [
        (34, OLLAMA, 8, None),
        (34, OLLAMA | {"{}.rope.freq_base": 1e6, "{}.rope.local.freq_base": 1e4}, 8, 30),
        (34, OLLAMA | {"{}.rope.scaling.factor": 2.0}, 2, None),
        (34, OLLAMA | {"{}.attention.sliding_window": 256}, None, 30),  # Not a Gemma.
        (34, {"{}.attention.sliding_window": 16}, None, 30),  # From llama.cpp.
        (26, OLLAMA, None, None),
    ],
)
def test_what_ollama_implies_for_gemma_3(opened, layers, keys, factor, cap):
    keys = keys | {"{}.final_logit_softcapping": 30.0}
    model = opened("gemma3_text", keys, num_hidden_layers=layers)
    assert model.config()["rope_parameters"]["full_attention"].get("factor") == factor
    assert model.config()["final_logit_softcapping"] == cap
    assert model.warning() is None


@pytest.mark.parametrize("case", ["llama, some biases", "qwen3, biases", "ministral 3"])
def test_transformers_uses_biases_and_a_temperature(tmp_path, case):
    family, settings = FAMILIES[case]
    reference = write_gguf(tmp_path / "m.gguf", family, **settings)
    model = hf.load_model(tmp_path / "m.gguf", activations="float")
    logits = model(reference["input_ids"][None]).logits[0].detach()
    assert error(logits, reference["logits"]) < 0.005


@pytest.mark.parametrize("family", ["qwen2", "phi3"])
def test_a_bias_that_the_model_would_drop_is_refused(opened, family):
    with pytest.raises(CheckpointError, match=r"attn_output\.bias', which would be left unused"):
        opened(family, tensors={"blk.0.attn_output.bias": torch.ones(32)})


def test_sampling_defaults(opened):
    stated = {"temp": 0.6, "top_k": 20, "top_p": 7.0, "min_p": 0.05, "penalty_repeat": 1.1}
    model = opened(keys={f"general.sampling.{key}": value for key, value in stated.items()})
    assert sampling_defaults(model.file) == {
        "temperature": 0.6,
        "top_k": 20,
        "min_p": 0.05,
        "repetition_penalty": 1.1,
        "do_sample": True,
    }
    assert model.unknown_keys == ["general.sampling.top_p"]
