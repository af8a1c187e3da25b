"""Finds the model or the adapter that a user names, and decides which kind of checkpoint it is."""

import re
from pathlib import Path

from transformers import PreTrainedConfig

from vllm_plugin_lowbit.checkpoint import kinds
from vllm_plugin_lowbit.checkpoint.adapters.peft_files import (
    CONFIG,
    AdapterFiles,
    read_peft_adapter,
)
from vllm_plugin_lowbit.checkpoint.weight_files import starts_with
from vllm_plugin_lowbit.formats.stored import CheckpointError

HUB_NAME = re.compile(r"(?P<repository>[\w.-]+/[\w.-]+):(?P<tag>[\w./-]+)")
FILE_SUFFIXES = (".gguf", ".pt", ".pth")


def open_checkpoint(model: str) -> kinds.Checkpoint:
    file = find_lone_file(model)
    return open_lone_file(file) if file else kinds.FolderCheckpoint(model)


def open_lone_file(file: Path) -> kinds.LoneFile:
    if file.suffix == ".gguf" or starts_with(file, b"GGUF"):  # Ollama's files have no suffix.
        # Imported late, since every vLLM process imports this module.
        from vllm_plugin_lowbit.checkpoint.gguf.model import GgufModel

        return GgufModel(file)
    return kinds.TorchaoCheckpoint(file)


def open_adapter(path: Path, config: PreTrainedConfig) -> AdapterFiles:
    """PEFT's folder, or a GGUF for the model of `config`. Errors name a file without its folder."""
    if not path.is_file():
        if not (path / CONFIG).exists() and (files := sorted(path.glob("*.gguf"))):
            raise ValueError(f"It has no {CONFIG}. To use a GGUF, name the file: {files[0].name}")
        return read_peft_adapter(path)
    from vllm_plugin_lowbit.checkpoint.gguf.adapter import read_gguf_adapter

    if path.name.startswith("adapter_") and path.suffix != ".gguf":
        raise ValueError(
            f"{path.name} is only a part of an adapter. Name the folder that holds it."
        )
    try:
        return read_gguf_adapter(path, config)
    except (CheckpointError, PermissionError) as error:
        raise ValueError(str(error).replace(str(path), path.name)) from None


def find_lone_file(
    model: str,
    revision: str | None = None,
    token: str | bool | None = None,
    cache: str | None = None,
) -> Path | None:
    """Downloads it if `model` is `owner/repository:TYPE`."""
    path = Path(model).expanduser()
    if path.is_file():
        return path
    if not path.exists() and (name := HUB_NAME.fullmatch(model)):
        from vllm_plugin_lowbit.checkpoint.gguf.hub import download

        return download(name["repository"], name["tag"], revision, token, cache)
    if not path.exists() and path.suffix in FILE_SUFFIXES:
        raise CheckpointError(f"{path} does not exist.")
    if not (path / "config.json").exists() and (files := sorted(path.glob("*.gguf"))):
        raise CheckpointError(
            f"{path} has no config.json. To use a GGUF, name the file: {files[0]}"
        )
    return None
