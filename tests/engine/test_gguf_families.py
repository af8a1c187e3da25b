"""The families in the archive, which llama.cpp's own converter wrote."""

import numpy as np
import pytest
import torch
import transformers

from tests.support.adapters import write_adapter
from tests.support.archived_families import ARCHIVED, archived, unpack
from tests.support.commands import exact_logits, lowbit
from tests.support.encoders import assert_pools
from tests.support.engine import EXACT, assert_agrees, error
from tests.support.gguf_files import byte_pair_metadata, save, write_edited
from tests.support.loading import assert_loads
from tests.support.references import reference_checkpoint
from vllm_plugin_lowbit.checkpoint.adapters.checks import Adapter
from vllm_plugin_lowbit.checkpoint.gguf.container import Container
from vllm_plugin_lowbit.checkpoint.gguf.model import GgufModel
from vllm_plugin_lowbit.checkpoint.opening import open_adapter

DECODERS = [family for family in ARCHIVED if not family.startswith("modernbert")]
MENDED = ("ernie4_5_moe", "granitemoehybrid.experts")  # vLLM needs help with these.
TRAINABLE = [family for family in DECODERS if family != "llama4_text"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("families"))


def rewritten(file, target, keys=None, change=None):
    """In floats. `change` edits the dict of its tensors."""
    stored = Container(file)
    tensors = {name: each.dequantize() for name, each in stored.tensors.items()}
    if change:
        change(tensors)
    own = stored.under(f"{stored.architecture}.") | (keys or {})
    metadata = {f"{stored.architecture}.{key}": value for key, value in own.items()}
    arrays = {name: (np.ascontiguousarray(each), "F32") for name, each in tensors.items()}
    save(target, stored.architecture, metadata, arrays)
    return target


@pytest.mark.parametrize("family", ARCHIVED)
def test_every_key_is_understood_and_transformers_agrees(folder, family):
    file, reference = archived(folder, family)
    assert GgufModel(file).unknown_keys == []
    if family in TRAINABLE:
        assert_loads(file, reference)
    elif family in DECODERS:
        with pytest.raises(NotImplementedError, match="Only vLLM runs this"):
            assert_loads(file, reference)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=[pytest.mark.each_vllm] * (name in MENDED)) for name in DECODERS],
)
def test_the_engine_agrees(folder, family):
    assert_agrees(*archived(folder, family), "exact")


@pytest.mark.slow
def test_modern_bert(folder):
    file, reference = archived(folder, "modernbert")
    expected = torch.nn.functional.normalize(reference["logits"].mean(0, keepdim=True))
    texts = [reference["input_ids"].tolist()]
    assert_pools(file, texts, expected, 1e-4, pooling="MEAN", **EXACT)
    file, reference = archived(folder, "modernbert.scores")
    assert_pools(file, texts, reference["logits"][None], 1e-4, task="classify", **EXACT)


def products(adapter, model):
    files = open_adapter(adapter, GgufModel(model).read().config)
    factors = Adapter(files.config, files.tensors).factors()
    return {layer: up @ down for layer, (down, up) in factors.items()}


@pytest.mark.slow
@pytest.mark.parametrize("family", TRAINABLE)
def test_an_adapter_is_merged_and_converted(folder, tmp_path, family):
    model, reference = archived(folder, family)
    tokens, adapter = reference["input_ids"], tmp_path / "adapter"
    spared = ["out_proj"] if family.startswith("nemotron_h") else None  # PEFT refuses it there.
    adapted = write_adapter(model, adapter, tokens, exclude_modules=spared)
    lowbit("export", model, tmp_path / "merged.gguf", "--adapter", adapter, "--weights", "keep")
    assert error(exact_logits(tmp_path / "merged.gguf", tokens), adapted) < 0.005
    export = ("export", model, tmp_path / "a.gguf", "--adapter", adapter, "--adapter-only")
    if ARCHIVED[family].keys() & {"kv_lora_rank", "moe_latent_size"}:
        assert "llama.cpp would ignore that" in lowbit(*export, status=1)
        return
    lowbit(*export)
    torch.testing.assert_close(products(tmp_path / "a.gguf", model), products(adapter, model))


def test_qwen3_next_from_before_its_inputs_were_split(tmp_path):
    def fuse(tensors):
        queries, keys, values = tensors.pop("blk.0.attn_qkv.weight").split([64, 64, 128])
        parts = queries, keys, values, tensors.pop("blk.0.attn_gate.weight")
        by_key_head = [part.unflatten(0, (2, -1)) for part in parts]
        tensors["blk.0.ssm_in.weight"] = torch.cat(by_key_head, 1).flatten(0, 1)

    file, reference = reference_checkpoint("gguf-qwen3-next")
    assert_loads(rewritten(file, tmp_path / "m.gguf", change=fuse), reference)


def test_granite_4_states_the_sizes_of_layers_that_it_lacks(tmp_path):
    keys = dict.fromkeys(("ssm.conv_kernel", "ssm.state_size", "ssm.inner_size"), 4)
    file = rewritten(reference_checkpoint("gguf-granite")[0], tmp_path / "m.gguf", keys)
    assert GgufModel(file).warning() is None


@pytest.mark.slow
def test_granite_3_does_not_split_as_the_vocabulary_that_its_file_names(tmp_path):
    original = transformers.AutoTokenizer.from_pretrained(
        "ibm-granite/granite-3.1-1b-a400m-instruct"
    )
    keys = byte_pair_metadata(original, "refact")
    file = write_edited(tmp_path / "m.gguf", "granite", keys, vocab_size=len(original), head_dim=8)
    text = "Steps:\n\n1. Add  12 and 345."
    assert GgufModel(file).tokenizer().encode(text) == original.encode(text)


@pytest.mark.parametrize(
    ("family", "keys", "cause"),
    [
        ("glm4", {"rope.dimension_sections": [2, 3, 3, 0]}, "a GLM for images"),
        ("smollm3", {"attention.rope_pattern": [True]}, "not for 4 layers"),
        ("olmoe", {"expert_gating_func": 2}, "expert_gating_func = 2"),
        ("olmo2", {"attention.clamp_kqv": 8.0}, "clamp_kqv = 8"),
        ("granitemoeshared", {"expert_shared_feed_forward_length": 0}, "shexp.* left unused"),
    ],
)
def test_a_variant_that_its_row_does_not_cover_is_refused(folder, tmp_path, family, keys, cause):
    with pytest.raises(ValueError, match=cause):
        GgufModel(rewritten(archived(folder, family)[0], tmp_path / "m.gguf", keys))


@pytest.mark.parametrize(
    ("architecture", "tensor", "prospects"),
    [
        ("cohere2moe", "attn_q", "should run, since transformers knows 'cohere2_moe'"),
        ("rwkv7", "time_mix_key", "would not run on a CPU either, since it uses recurrent"),
        ("plamo3", "attn_qkv", "only if vLLM has code for it"),
    ],
)
def test_any_other_is_refused_with_its_originals_prospects(
    tmp_path, architecture, tensor, prospects
):
    save(
        tmp_path / "m.gguf", architecture, {}, {f"blk.0.{tensor}.weight": (np.ones(4, "f4"), "F32")}
    )
    with pytest.raises(ValueError, match=f"{prospects}.*lowbit reads: .*smollm3"):
        GgufModel(tmp_path / "m.gguf")
