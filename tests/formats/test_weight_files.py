"""Choosing a model's files where the hub, or a second whole copy, makes that harder."""

import json
import shutil
from fnmatch import fnmatch

import pytest
import torch
from safetensors.torch import save_file

from vllm_plugin_lowbit.checkpoint import folder as weight_files
from vllm_plugin_lowbit.checkpoint.folder import ModelFolder
from vllm_plugin_lowbit.formats import CheckpointError

SHARD = "model-00001-of-00001.safetensors"


def write_files(folder, *names):
    folder.mkdir(exist_ok=True)
    for name in names:
        save_file({"weight": torch.ones(1)}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": SHARD}}))


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """A folder that stands for the hub."""
    remote, cache = tmp_path / "remote", tmp_path / "cache"

    def download(repo_id, allow_patterns, ignore_patterns=None):
        cache.mkdir(exist_ok=True)
        for file in remote.iterdir():
            if any(fnmatch(file.name, pattern) for pattern in allow_patterns):
                shutil.copy(file, cache)
        return cache

    def listing(repo_id, **options):
        return [file.name for file in remote.iterdir()]

    monkeypatch.setattr(weight_files, "snapshot_download", download)
    monkeypatch.setattr(weight_files, "list_repo_files", listing)
    return remote


def test_only_the_models_own_weights_are_fetched_and_only_when_asked(repository):
    write_files(repository, "model.safetensors", "adapter_model.safetensors")
    folder = ModelFolder.find("owner/model")
    assert folder.weight_names() == ["model.safetensors"]
    assert not list(folder.path.glob("*.safetensors"))
    assert folder.weight_files() == list(folder.path.glob("*.safetensors"))


def test_a_repository_of_gguf_files_says_how_to_name_one(repository):
    write_files(repository, "m-Q4_0.gguf")
    with pytest.raises(CheckpointError, match=r"name the file: owner/model:m-Q4_0\.gguf"):
        ModelFolder.find("owner/model").check_has_config()


def test_two_whole_copies_are_read_as_transformers_does_with_a_warning(tmp_path):
    write_files(tmp_path, "model.safetensors", SHARD)
    with pytest.warns(UserWarning, match="holds the model twice"):
        assert ModelFolder.find(str(tmp_path)).weight_names() == ["model.safetensors"]
