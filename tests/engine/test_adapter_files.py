"""An adapter is served as it was trained, or refused with the file or tensor at fault."""

import json

import pytest
import torch
from safetensors.torch import load_file

from tests.support import engine
from tests.support.adapters import WEIGHTS, edited_copy, next_logprobs, request_for, write_adapter
from tests.support.engine import in_fork
from tests.support.gguf_families import FAMILIES
from tests.support.gguf_files import write_gguf
from tests.support.vision_models import write_vision_model

LORA = engine.EXACT | {"enable_lora": True, "max_model_len": 64}
CONFIG = "adapter_config.json"
K, DOWN = "model.layers.0.self_attn.k_proj", "model.layers.1.mlp.down_proj"
EMBEDDING, HEAD = "model.embed_tokens.base_layer.weight", "lm_head.base_layer.weight"


def outcomes(model, folders, tokens, **options):
    """Logprobs or a message for each. All take the same id, which a refusal must leave free."""
    llm, results = engine.start(model, **LORA | options), {}
    for folder in folders:
        try:
            results[folder.name] = next_logprobs(llm, tokens, request_for(folder)).numpy()
            llm.llm_engine.remove_lora(1)
        except ValueError as error:
            results[folder.name] = str(error)
    return results


def assert_served(outcome, logits):
    assert not isinstance(outcome, str), outcome
    engine.assert_close(outcome, logits[-1:])


def changing(name, change):
    return lambda tensors: tensors | {name: change(tensors.get(name))}


def with_one_row_changed(matrix):
    return matrix.index_copy(0, torch.tensor([150]), matrix[:1])


EDITS = {
    "narrow input": (
        changing(f"{DOWN}.lora_A.weight", lambda a: a[:, :96]),
        f"[4, 96] and [128, 4] for lora_A and lora_B of {DOWN}, but that layer needs [4, 192]",
    ),
    "narrow output": (
        changing(f"{K}.lora_B.weight", lambda b: b[:32]),
        f"[32, 4] for lora_A and lora_B of {K}, but that layer needs [4, 128] and [64, 4]",
    ),
    "narrow head": (changing("lm_head.lora_B.weight", lambda b: b[:190]), "and [200, 4]"),
    "another rank": ({"r": 2}, "adapter_config.json gives them a rank of 2"),
    "NaN": (
        changing(f"{K}.lora_B.weight", lambda b: b * torch.nan),
        f"{K}.lora_B.weight holds NaN",
    ),
    "integers": (
        changing(f"{K}.lora_A.weight", torch.Tensor.char),
        "lora_A.weight holds torch.int8",
    ),
    "no B": (
        lambda tensors: {n: each for n, each in tensors.items() if n != f"{K}.lora_B.weight"},
        f"lacks the tensor {K}.lora_B.weight",
    ),
    "no tensors": (lambda tensors: {}, "has no lora_A or lora_B tensors"),
    "a norm": (changing("model.norm.weight", lambda _: torch.ones(128)), "model.norm.weight, but"),
    "a base layer": (
        changing(f"{K}.base_layer.weight", lambda _: torch.ones(64, 128)),
        f"{K}.base_layer.weight, but",
    ),
    "a trained head": (changing(HEAD, lambda w: w + w.roll(1, 0)), f"{HEAD} differs"),
    "a trained token": (changing(EMBEDDING, with_one_row_changed), "first at token 150"),
    "more tokens": (changing(HEAD, lambda w: torch.cat([w, w[:2]])), "has shape [202, 128]"),
    "text for r": ({"r": "4"}, f'{CONFIG} has "r": "4". Input should be a valid integer'),
    "no alpha": ({"lora_alpha": None}, f'{CONFIG} lacks "lora_alpha"'),
    "text for a flag": ({"use_rslora": "false"}, 'has "use_rslora": "false"'),
    "not LoRA": ({"peft_type": "ADALORA"}, 'has "peft_type": "ADALORA"'),
    "DoRA": ({"use_dora": True}, 'sets "use_dora"'),
    "KaSA": ({"kasa_config": {"beta": 1}}, 'sets "kasa_config"'),
    "PiSSA": ({"init_lora_weights": "pissa"}, "\"init_lora_weights\": 'pissa'"),
}
DAMAGE = {
    "not JSON": (CONFIG, lambda data: data[:-1] + b",}", f"{CONFIG} is not a JSON object"),
    "truncated": (WEIGHTS, lambda data: data[:-9], f"{WEIGHTS} is truncated"),
    "a pointer": (WEIGHTS, lambda _: b"version https://git-lfs.example", "is a Git LFS pointer"),
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """The outcome for each variant of one adapter, and the logits that it was trained to give."""
    root = tmp_path_factory.mktemp("adapters")
    model, trained = root / "model.gguf", root / "trained"
    torch.manual_seed(0)
    tokens = write_gguf(model)["input_ids"]
    settings = {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"q_proj": 5}, "use_rslora": True}
    targets = ["q_proj", "k_proj", "down_proj", "embed_tokens", "lm_head"]
    logits = write_adapter(model, trained, tokens, target_modules=targets, **settings)
    # PEFT saves these as the trainer had them, which is before they were rounded for the GGUF.
    rounded = load_file(root / "source/model.safetensors")
    copies = {name: rounded[name.replace("base_layer.", "")] for name in (EMBEDDING, HEAD)}
    copies = {name: w + torch.randn_like(w) * w.std() / 11 for name, w in copies.items()}
    sound = edited_copy(trained, root / "sound", lambda tensors: tensors | copies)
    for name, (edit, _) in EDITS.items():
        edited_copy(sound, root / name, **edit if isinstance(edit, dict) else {"tensors": edit})
    for name, (file, damage, _) in DAMAGE.items():
        (edited_copy(sound, root / name) / file).write_bytes(damage((sound / file).read_bytes()))
    old = edited_copy(sound, root / "old")
    torch.save(load_file(sound / WEIGHTS), old / "adapter_model.bin")
    (old / WEIGHTS).unlink()
    config = json.loads((old / CONFIG).read_text()) | {"rank_pattern": {"q_proj": 2}, "bias": None}
    (old / CONFIG).write_text(json.dumps(config), encoding="utf-8-sig")
    folders = [root / name for name in (*EDITS, *DAMAGE, "sound", "old")]
    options = {"enable_lora_embedding_modules": True}
    return in_fork(outcomes, model, folders, tokens.tolist(), **options), logits


@pytest.mark.parametrize("name", [*EDITS, *DAMAGE])
def test_the_fault_is_named(llama, name):
    assert (EDITS | DAMAGE)[name][-1] in llama[0][name]


@pytest.mark.parametrize("name", ["sound", "old"])
def test_scaling_keys_count_and_unchanged_copies_of_the_head_are_accepted(llama, name):
    assert_served(llama[0][name], llama[1])


def with_tower(text_prefix, tower):
    def rename(tensors):
        factors = {"lora_A": torch.ones(4, 16), "lora_B": torch.ones(16, 4)}
        renamed = {name.replace("model.", text_prefix, 1): each for name, each in tensors.items()}
        return renamed | {f"{tower}.{name}.weight": each for name, each in factors.items()}

    return rename


def test_an_adapter_from_gemma_3_with_its_tower_serves_the_text_only_file(tmp_path):
    family, settings = FAMILIES["gemma3"]
    model, trained = tmp_path / "model.gguf", tmp_path / "trained"
    tokens = write_gguf(model, family, **settings)["input_ids"]
    logits = write_adapter(model, trained, tokens)
    tower = "vision_tower.vision_model.encoder.layers.0.self_attn.out_proj"
    names = {
        "old": with_tower("language_model.model.", tower),
        "new": with_tower("model.language_model.", f"model.{tower}"),
    }
    folders = [edited_copy(trained, tmp_path / name, rename) for name, rename in names.items()]
    for outcome in in_fork(outcomes, model, folders, tokens.tolist()).values():
        assert_served(outcome, logits)


def an_image_and_then_text(folder, prompts):
    from vllm import SamplingParams

    options = {"skip_tokenizer_init": False, "limit_mm_per_prompt": {"image": 1, "video": 0}}
    llm = engine.start(folder, enable_lora=True, enforce_eager=True, **options)
    adapter, settings = request_for(folder / "adapter"), SamplingParams(max_tokens=1)
    with pytest.raises(ValueError, match=r"It changes visual\..*without the tower"):
        llm.generate(prompts[1], settings, lora_request=adapter)
    return llm.generate(prompts[0], settings, lora_request=adapter)[0].outputs[0].finish_reason


def test_an_image_is_refused_where_the_towers_part_of_the_adapter_would_be_dropped(tmp_path):
    cases = write_vision_model(tmp_path, "qwen3.5")
    write_adapter(tmp_path, tmp_path / "adapter", cases[0][1]["input_ids"])
    assert in_fork(an_image_and_then_text, tmp_path, [prompt for prompt, _ in cases]) == "length"


def test_layers_that_the_user_excludes_are_left_out(tmp_path):
    model, narrow, wide = tmp_path / "model.gguf", tmp_path / "narrow", tmp_path / "wide"
    tokens = write_gguf(model)["input_ids"]
    logits = write_adapter(model, narrow, tokens, target_modules=["down_proj"])
    extra = {f"{K}.lora_A.weight": torch.ones(4, 128), f"{K}.lora_B.weight": torch.ones(64, 4)}
    edited_copy(narrow, wide, lambda tensors: tensors | extra)
    seen = in_fork(outcomes, model, [wide], tokens.tolist(), lora_target_modules=["down_proj"])
    assert_served(seen["wide"], logits)
