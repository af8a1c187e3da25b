"""Telling a lone GGUF or torchao file from a folder or a repository."""

import re
from pathlib import Path

from vllm_plugin_lowbit.formats.stored import CheckpointError

HUB_NAME = re.compile(r"(?P<repository>[\w.-]+/[\w.-]+):(?P<tag>[\w./-]+)")
FILE_SUFFIXES = (".gguf", ".pt", ".pth")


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
    if (
        path.is_dir()
        and not (path / "config.json").exists()
        and (files := sorted(path.glob("*.gguf")))
    ):
        raise CheckpointError(
            f"{path} has no config.json. To use a GGUF, name the file: {files[0]}"
        )
    return None
