"""Writes a model's folder a shard at a time."""

import fnmatch
import glob
import json
import shutil
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, TypeAdapter
from safetensors.torch import save_file

from vllm_plugin_lowbit.checkpoint.folder import SEPARATE_CONFIGS, ModelFolder
from vllm_plugin_lowbit.checkpoint.model_config import QUANTIZATION_KEYS
from vllm_plugin_lowbit.checkpoint.staging import share_like
from vllm_plugin_lowbit.checkpoint.text_files import read_json
from vllm_plugin_lowbit.formats import CheckpointError
from vllm_plugin_lowbit.host import release_freed_memory

SHARD_BYTES = 250_000_000  # One is held in memory until it is full.
LARGE_BYTES = 1 << 20
# A tokenizer, a processor, a model's own code and its licence.
COMPANIONS = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py", "LICENSE*", "NOTICE*")
MODULES = "modules.json"  # What sentence-transformers runs after the model, each in a folder.
TEMPLATES = "additional_chat_templates/*.jinja"
ASSISTANT = "assistant/*"  # Gemma 4's, which drafts for the model.
# These describe the source's weights, or how they were made.
LEFT_BEHIND = (
    *("config.json", "*.index.json", *SEPARATE_CONFIGS, "quantization_config.json"),
    *("adapter_config.json", "trainer_state.json", "*_results.json"),
)


class FolderWriter:
    def __init__(self, path: Path, source: ModelFolder) -> None:
        self._source = source
        # Now, so that a fault in these shows before the weights have been written.
        self._companions = source.fetch(
            *COMPANIONS, TEMPLATES, ASSISTANT, *_files_of_modules(source)
        )
        path.mkdir()
        self._path, self._bytes = path, 0
        self._waiting: dict[str, torch.Tensor] = {}
        self._shards: list[list[str]] = []

    def add(self, name: str, tensor: torch.Tensor) -> None:
        if sum(each.nbytes for each in self._waiting.values()) + tensor.nbytes > SHARD_BYTES:
            self._write_shard()
        self._waiting[name] = tensor.contiguous()
        self._bytes += tensor.nbytes
        if tensor.nbytes > LARGE_BYTES:  # Making it has left holes several times its size.
            release_freed_memory()

    def finish(self, quantization: dict[str, Any] | None, unties: bool) -> None:
        self._write_shard()
        self._name_shards()
        config = read_json(self._source.path / "config.json")
        for part in filter(None, (config, config.get("text_config"))):
            for key in QUANTIZATION_KEYS:
                part.pop(key, None)
            part |= {"tie_word_embeddings": False} if unties else {}
        config |= {"quantization_config": quantization} if quantization else {}
        _write_json(self._path / "config.json", config)
        share_like(self._path / "config.json", self._path.glob("*.safetensors"))
        for name in self._companions:
            if "/" in name or not any(fnmatch.fnmatch(name, pattern) for pattern in LEFT_BEHIND):
                (self._path / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self._source.path / name, self._path / name)

    def _write_shard(self) -> None:
        if self._waiting:
            save_file(self._waiting, self._path / str(len(self._shards)), {"format": "pt"})
            self._shards.append(list(self._waiting))
            self._waiting = {}

    def _name_shards(self) -> None:
        count, places = len(self._shards), dict[str, str]()
        for number, names in enumerate(self._shards):
            file = f"model{f'-{number + 1:05}-of-{count:05}' * (count > 1)}.safetensors"
            (self._path / str(number)).rename(self._path / file)
            places |= dict.fromkeys(names, file)
        if count > 1:
            index = {"metadata": {"total_size": self._bytes}, "weight_map": places}
            _write_json(self._path / "model.safetensors.index.json", index)


class _Module(BaseModel):
    path: Path


def _files_of_modules(source: ModelFolder) -> list[str]:
    """As patterns. A router has modules of its own, one level down."""
    if MODULES not in source.names:
        return []
    try:
        modules = TypeAdapter(list[_Module]).validate_python(
            json.loads((source.path / MODULES).read_bytes())
        )
    except ValueError:
        raise CheckpointError(
            f"{source.path / MODULES} is not a JSON list of modules with paths. Correct it there."
        ) from None
    folders = [module.path for module in modules if module.path.parts]
    if outside := [folder for folder in folders if folder.is_absolute() or ".." in folder.parts]:
        raise CheckpointError(
            f"{source.path / MODULES} lists {outside[0]}, outside its folder. Correct it there."
        )
    return [f"{glob.escape(str(folder))}/{depth}" for folder in folders for depth in ("*", "*/*")]


def _write_json(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n")
