"""An export is whole or absent, replaces nothing unasked, and names what does not fit."""

import os
import shutil
import signal

import pytest
import torch

from tests.support.adapters import edited_copy, write_adapter
from tests.support.commands import files_of_at_most, lowbit
from tests.support.gguf_files import write_gguf
from tests.support.references import reference_checkpoint
from vllm_plugin_lowbit.checkpoint import folder_writer

UP = "model.layers.1.mlp.up_proj"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A GGUF, the folder that it came from, and an adapter for both."""
    folder = tmp_path_factory.mktemp("made")
    tokens = write_gguf(folder / "m.gguf", tie_word_embeddings=True)["input_ids"]
    write_adapter(folder / "m.gguf", folder / "adapter", tokens)
    return folder


def renamed(new):
    return lambda tensors: {name.replace(UP, new): each for name, each in tensors.items()}


def with_more(name, values):
    return lambda tensors: tensors | {name: values}


FAULTS = {
    "model.layers.7.mlp.up_proj, which matches no layer": renamed("model.layers.7.mlp.up_proj"),
    "model.norm, which matches no layer": renamed("model.norm"),
    "routed experts": renamed("model.layers.1.mlp.experts.0.up_proj"),
    f"[4, 64] and [192, 4] for lora_A and lora_B of {UP}": with_more(
        f"{UP}.lora_A.weight", torch.ones(4, 64)
    ),
    "a rank of 4": with_more(f"{UP}.lora_A.weight", torch.ones(3, 128)),
    f"{UP}.lora_A.weight holds NaN": with_more(
        f"{UP}.lora_A.weight", torch.full((4, 128), torch.nan)
    ),
    "lacks the tensor lm_head.lora_B": with_more("lm_head.lora_A.weight", torch.ones(4, 128)),
    "stores base_model.model.model.norm.weight": with_more("model.norm.weight", torch.ones(128)),
    "lm_head.weight differs": with_more("lm_head.weight", torch.ones(200, 128)),
    '"use_dora"': {"use_dora": True},
    "'pissa'": {"init_lora_weights": "pissa"},
}


@pytest.mark.parametrize("cause", FAULTS)
def test_an_adapter_that_does_not_fit(made, tmp_path, cause):
    edits = FAULTS[cause] if isinstance(FAULTS[cause], dict) else {"tensors": FAULTS[cause]}
    adapter = edited_copy(made / "adapter", tmp_path / "adapter", **edits)
    for model, *flags in (["source"], ["m.gguf"], ["m.gguf", "--adapter-only"]):
        out = tmp_path / "new" / "out"
        assert cause in lowbit("export", made / model, out, "--adapter", adapter, *flags, status=1)
        assert not out.parent.exists()


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("m.gguf out --weights int4", "quantized already"),
        ("m.gguf out --adapter adapter --weights fp8", "GGUF has no fp8"),
        ("m.gguf out --adapter-only", "needs --adapter"),
        ("m.gguf out --adapter absent", "absent does not exist"),
        ("m.gguf out --adapter m.gguf", "is not a LoRA adapter"),
        ("m.gguf out --adapter source", "adapter_config.json"),
        ("source out.gguf", "start from the model's GGUF"),
        ("source out --weights keep", "changes nothing"),
        ("source source --force", "would destroy source"),
        ("source source/model.safetensors --force", "would destroy"),
        ("source source/config.json --force", "would destroy"),
        ("m.gguf adapter --adapter adapter --force", "would destroy adapter"),
        ("m.gguf adapter/adapter_config.json --adapter adapter --force", "would destroy"),
        ("source .. --force", "would destroy"),
    ],
)
def test_a_command_that_cannot_be_meant(made, monkeypatch, command, cause):
    monkeypatch.chdir(made)
    before = set(made.rglob("*"))
    assert cause in lowbit("export", *command.split(), status=1)
    assert set(made.rglob("*")) == before


@pytest.mark.filterwarnings("ignore:.*(tie|embedding)")
def test_what_llama_cpp_would_not_apply(made, tmp_path):
    deepseek, tokens = reference_checkpoint("gguf-deepseek-v3")[0], torch.arange(4)
    for model, target in ((made / "m.gguf", "lm_head"), (deepseek, "kv_a_proj_with_mqa")):
        write_adapter(model, tmp_path / target, tokens, target_modules=[target])
        flags = "--adapter", tmp_path / target, "--adapter-only"
        assert "Leave out --adapter-only" in lowbit(
            "export", model, tmp_path / "o", *flags, status=1
        )


def contents(folder):
    return {each: each.read_bytes() if each.is_file() else None for each in folder.rglob("*")}


def test_only_force_replaces_and_only_with_a_whole_export(made, tmp_path, monkeypatch):
    command = "export", made / "source", tmp_path / "out"
    (tmp_path / "out").mkdir()
    lowbit(*command, "--weights", "int4", "--force")
    earlier = contents(tmp_path)
    assert "--force" in lowbit(*command, status=1)

    def full_disk(*arguments):
        raise OSError(28, "No space left on device")

    for failure, status in ((full_disk, 1), (lambda *_: os.kill(os.getpid(), signal.SIGTERM), 130)):
        with monkeypatch.context() as patch:
            patch.setattr(folder_writer, "share_like", failure)
            lowbit(*command, "--force", status=status)
        assert contents(tmp_path) == earlier
    lowbit(*command, "--force")
    assert [each.name for each in tmp_path.iterdir()] == ["out"]
    assert contents(tmp_path) != earlier


def test_not_even_force_replaces_what_is_the_users_own(made, tmp_path):
    folder = "export", made / "source"
    file = "export", "--adapter", made / "adapter", made / "m.gguf"
    lowbit(*folder, tmp_path / "export")
    (tmp_path / "export/notes.txt").write_text("mine")
    shutil.copytree(made / "source", tmp_path / "another model")
    (tmp_path / "empty").mkdir()
    (tmp_path / "file").write_text("mine")
    (tmp_path / "link").symlink_to("file")
    os.mkfifo(tmp_path / "pipe")
    before = contents(tmp_path)
    for command, names in (
        (file, ["export", "empty", "link", "pipe"]),
        (folder, ["export", "another model", "file", "link"]),
    ):
        for name in names:
            assert "Not even --force" in lowbit(*command, tmp_path / name, "--force", status=1)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("flags", [["m.gguf"], ["m.gguf", "--adapter-only"], ["source"]], ids=str)
def test_a_disk_that_fills_at_the_very_end_keeps_the_old_export(made, tmp_path, flags):
    out = tmp_path / "out"
    command = "export", made / flags[0], out, "--adapter", made / "adapter", "--force", *flags[1:]
    lowbit(*command)
    before = contents(tmp_path)
    for lacking in (1, 100, 2000):
        with files_of_at_most(max(len(data or "") for data in before.values()) - lacking):
            said = lowbit(*command, status=1)
        assert f"Could not write {out}" in said
        assert "File too large" in said
        assert contents(tmp_path) == before
