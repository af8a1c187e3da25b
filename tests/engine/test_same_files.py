"""The engine, `hf.load_model` and `lowbit inspect` accept and refuse the same folders."""

import json
import shutil
import zlib

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import engine
from tests.support.loading import assert_loads
from tests.support.models import AWQ, edit_config, edit_tensors, write_model
from vllm_plugin_lowbit import hf, kernels
from vllm_plugin_lowbit.cli import main
from vllm_plugin_lowbit.formats import CheckpointError

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
GENERATION = "generation_config.json"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
LAYER = "model.layers.1"
BOM = "\ufeff"


def writing(name, text, encoding="utf-8"):
    return lambda folder: (folder / name).write_text(text, encoding)


def rewriting(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def removing(name):
    return lambda folder: (folder / name).unlink()


def setting(**changes):
    return lambda folder: edit_config(folder, **changes)


def editing(change):
    return lambda folder: edit_tensors(folder, change)


def adding(name, tensor):
    return editing(lambda tensors: tensors.update({name: tensor}))


def storing(name, tensors):
    return lambda folder: save_file(tensors, folder / name)


def shard(folder):
    tensors = load_file(folder / WEIGHTS)
    places = {name: f"model-0000{1 + (LAYER in name)}-of-00002.safetensors" for name in tensors}
    for file in set(places.values()):
        save_file({name: tensors[name] for name in tensors if places[name] == file}, folder / file)
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))
    (folder / WEIGHTS).unlink()


def pickle(folder):
    torch.save(load_file(folder / WEIGHTS), folder / "pytorch_model.bin")
    (folder / WEIGHTS).unlink()


SECOND_SHARD = "model-00002-of-00002.safetensors"
STALE_INDEX = writing(INDEX, '{"weight_map": {"a": "model-00001-of-00005.safetensors"}}')
ONLY_HEAD = editing(lambda tensors: tensors.update({HEAD: tensors.pop(EMBEDDING)}))
ADAPTER = (
    storing("adapter_model.safetensors", {f"base_model.model.{HEAD}": torch.ones(200, 128)}),
    writing("adapter_config.json", '{"peft_type": "LORA", "base_model_name_or_path": "a/b"}'),
)
POINTER = "version https://git-lfs.example/v1\n"

# Each is the same model as the clean folder.
SOUND = {
    "clean": [],
    "only the head": [ONLY_HEAD],
    "only the head, pickled": [ONLY_HEAD, pickle],
    "a copy of the embedding": [editing(lambda t: t.update({HEAD: t[EMBEDDING].clone()}))],
    "a stale index": [STALE_INDEX],
    "shards and a stale index": [shard, STALE_INDEX],
    "shards without an index": [shard, removing(INDEX), *ADAPTER],
    "an index with a BOM": [shard, rewriting(INDEX, lambda data: BOM.encode() + data)],
    "an adapter": ADAPTER,
    "an adapter beside a pickle": [pickle, *ADAPTER, writing("training_args.bin", "x")],
    "a second copy that was not pulled": [writing("consolidated.safetensors", POINTER)],
    "another stray file": [storing("old.safetensors", {"model.norm.weight": torch.ones(128)})],
    "a bias of zeros": [adding(f"{LAYER}.mlp.down_proj.bias", torch.zeros(128))],
    "a rotary cache": [adding(f"{LAYER}.self_attn.rotary_emb.cos_cached", torch.ones(4, 32))],
    "a scale for the cache": [adding(f"{LAYER}.self_attn.k_scale", torch.ones(1))],
    "layers for drafting": [
        setting(num_nextn_predict_layers=1),
        adding("model.layers.2.enorm.weight", torch.ones(128)),
        adding("mtp.norm.weight", torch.ones(128)),
    ],
}
# By what every message must say.
REFUSED = {
    f"{LAYER}.mlp.down_proj.bias has no place": [
        adding(f"{LAYER}.mlp.down_proj.bias", torch.ones(128))
    ],
    f"{LAYER}.self_attn.k_proj.bias has no place": [
        adding(f"{LAYER}.self_attn.k_proj.bias", torch.ones(64))
    ],
    "model.norm.bias has no place": [adding("model.norm.bias", torch.ones(128))],
    "lm_head.bias has no place": [adding("lm_head.bias", torch.ones(200))],
    f"{LAYER}.": [setting(num_hidden_layers=1)],
    "model.norm.weight is missing": [editing(lambda tensors: tensors.pop("model.norm.weight"))],
    f"{EMBEDDING} is missing": [ONLY_HEAD, setting(tie_word_embeddings=False)],
    "model.norm.weight holds values that are not finite": [
        adding("model.norm.weight", torch.full([128], torch.nan))
    ],
    "model.norm.weight is stored twice": [
        lambda folder: (folder / WEIGHTS).rename(folder / "a.safetensors"),
        storing("b.safetensors", {"model.norm.weight": torch.ones(128)}),
    ],
}
# The engine refuses these before it builds a model.
REFUSED_EARLY = {
    f"{GENERATION} is not valid JSON": [writing(GENERATION, '{"eos_token_id": [2, 3],}')],
    f"{GENERATION} begins with a byte-order mark": [writing(GENERATION, BOM + "{}")],
    f"{GENERATION} is not UTF-8": [writing(GENERATION, "{}", "utf-16")],
    f"{GENERATION} is not a JSON object": [writing(GENERATION, "[]")],
    f"{GENERATION} is [2, '3']": [writing(GENERATION, '{"eos_token_id": [2, "3"]}')],
    "/config.json begins with a byte": [rewriting("config.json", lambda data: BOM.encode() + data)],
    "/config.json is not valid JSON": [rewriting("config.json", lambda data: data[:-9])],
    "is an adapter: name its base": [removing("config.json"), *ADAPTER],
    "config.json is 'sliu', which is no known activation": [setting(hidden_act="sliu")],
    "quant_method in config.json is 'aqlm'": [
        setting(quantization_config={"quant_method": "aqlm"})
    ],
    f"{INDEX} is not valid JSON": [shard, rewriting(INDEX, lambda data: data[:-1] + b",}")],
    "outside its folder": [shard, writing(INDEX, '{"weight_map": {"a": "b/../../c"}}')],
    f"lists {SECOND_SHARD}, which is missing": [shard, removing(SECOND_SHARD)],
    f"{SECOND_SHARD} is missing": [shard, removing(SECOND_SHARD), removing(INDEX)],
    "has no .safetensors or .bin files": [removing(WEIGHTS), *ADAPTER],
    f"{WEIGHTS} is truncated": [rewriting(WEIGHTS, lambda data: data[:-100])],
    f"{WEIGHTS} is a Git LFS pointer": [writing(WEIGHTS, POINTER)],
    "model.bin is truncated": [pickle, rewriting("pytorch_model.bin", lambda data: data[:-100])],
}
CASES = SOUND | REFUSED | REFUSED_EARLY


def checksum_or_refusal(folder):
    from vllm.model_executor.model_loader import get_model

    stage = "early"
    try:
        with engine.model_context(folder) as config:
            stage = "late"
            model = get_model(vllm_config=config)
    except ValueError as error:
        return stage, str(error)
    methods = (getattr(layer, "quant_method", None) for layer in model.modules())
    packed = [weight for method in methods for weight in getattr(method, "weights", ())]
    tensors = [*map(kernels.dequantize, packed), *model.parameters()]
    values = torch.cat([tensor.detach().float().flatten() for tensor in tensors])
    return "loaded", zlib.crc32(values.numpy().tobytes())


def outcomes_in_the_engine(folders):
    return {case: checksum_or_refusal(folder) for case, folder in folders.items()}


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """The clean model's reference, and each case's folder with what the engine makes of it."""
    clean, folders = tmp_path_factory.mktemp("clean"), {}
    reference = write_model(clean, "llama", AWQ, tie_word_embeddings=True)
    for case, steps in CASES.items():
        folders[case] = shutil.copytree(clean, tmp_path_factory.mktemp("case") / "model")
        for step in steps:
            step(folders[case])
    return reference, folders, engine.in_fork(outcomes_in_the_engine, folders)


@pytest.mark.parametrize("case", SOUND)
def test_a_sound_folder_gives_the_clean_model(cases, case):
    reference, folders, outcomes = cases
    assert outcomes[case] == ("loaded", outcomes["clean"][1])
    assert_loads(folders[case], reference)
    assert main(["inspect", str(folders[case])]) == 0


@pytest.mark.parametrize("cause", REFUSED | REFUSED_EARLY)
def test_a_damaged_folder_is_refused_by_its_cause(cases, cause, capsys):
    _, folders, outcomes = cases
    with pytest.raises(CheckpointError) as raised:
        hf.load_model(folders[cause])
    assert main(["inspect", str(folders[cause]), "--json"]) == 1
    stage, refusal = outcomes[cause]
    assert stage == ("early" if cause in REFUSED_EARLY else "late")
    for message in (refusal, str(raised.value), json.loads(capsys.readouterr().out)["error"]):
        assert cause in message
        assert ("ownload" in message and "again" in message) == ("truncated" in cause)


@pytest.mark.parametrize("name", ["tokenizer_config.json", "tokenizer.json", "chat_template.jinja"])
def test_a_tokenizers_file_is_named(cases, tmp_path, capsys, name):
    folder = shutil.copytree(cases[1]["clean"], tmp_path / "model")
    (folder / name).write_text(BOM + "{}")
    cause = f"{name} begins with a byte-order mark"
    with pytest.raises(CheckpointError, match=cause):
        hf.load_tokenizer(folder)
    assert main(["inspect", str(folder)]) == 1
    assert cause in capsys.readouterr().err
    assert cause in engine.refusal(folder, skip_tokenizer_init=False)
