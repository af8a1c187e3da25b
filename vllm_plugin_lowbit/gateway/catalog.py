"""From what a user lists to the models that a port may serve. No request can add to them."""

import json
import os
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from vllm_plugin_lowbit.gateway import ollama
from vllm_plugin_lowbit.gateway.entry import Entry

Text = Annotated[str, Field(min_length=1)]
WEIGHT_FILES = (".safetensors", ".bin")


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model: Text
    names: list[Text] = []
    flags: dict[str, Any] = {}


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid")

    models: list[_Table] = Field(min_length=1)


def entries_in(listed: str) -> list[Entry]:
    path = Path(os.path.expanduser(listed))  # noqa: PTH111, since it raises for an unknown user.
    if path.suffix == ".toml":
        return _entries_in_toml(path)
    if not path.is_dir() or _is_a_model(path, os.listdir(path)):  # noqa: PTH208
        return [entry_for(listed)]
    if entries := list(_entries_in_folder(path)):
        return entries
    raise ValueError(f"{path} holds no GGUF, and no folder with a config.json and weights.")


def entry_for(model: str, folder: Path = Path()) -> Entry:
    """A file or folder comes before Ollama's model of that name, and that before the hub's."""
    path = folder / os.path.expanduser(model)  # noqa: PTH111
    if path.exists():
        short = path.absolute().name if path.is_dir() else path.stem
        return Entry(str(path.absolute()), [model], [short])
    if entry := ollama.find(model):
        return entry
    is_path = model.startswith((".", "/", "~")) or path.suffix in (".gguf", ".pt", ".pth")
    if is_path and ":" not in model:
        raise FileNotFoundError(f"{path} does not exist.")
    if model.partition(":")[0].count("/") != 1:
        raise FileNotFoundError(
            f"{model} is no file or folder, and Ollama has not pulled it. Name a model on the hub "
            "as OWNER/NAME."
        )
    return Entry(model, [model])


def _is_a_model(folder: Path, files: list[str]) -> bool:
    return (folder / "config.json").exists() and any(name.endswith(WEIGHT_FILES) for name in files)


def _entries_in_folder(root: Path) -> Iterator[Entry]:
    from vllm_plugin_lowbit.checkpoint.gguf.hub import first_files_of_models

    for place, subfolders, files in os.walk(root, followlinks=True):
        folder = Path(place)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        if folder.resolve() in map(Path.resolve, folder.parents):  # A link leads back.
            subfolders.clear()
            continue
        found = first_files_of_models([name for name in files if not name.startswith(".")])
        if _is_a_model(folder, files):
            subfolders.clear()
            found = {"": ""}
        for name, file in found.items():
            inside = (folder / name).relative_to(root)
            yield Entry(str((folder / file).absolute()), [inside.as_posix()], [inside.name])


def _entries_in_toml(file: Path) -> list[Entry]:
    try:
        tables = _File.model_validate(tomllib.loads(file.read_text("utf-8-sig"))).models
    except ValidationError as error:
        fault = error.errors()[0]
        place = " ".join(str(key + 1 if type(key) is int else key) for key in fault["loc"])
        raise ValueError(
            f"{file}, at {place}: {fault['msg']}. Each model is a table [[models]] with the keys "
            "model, names and flags."
        ) from None
    except ValueError as error:
        raise ValueError(f"{file} is not TOML in UTF-8: {error}") from None
    entries = [entry_for(table.model, file.parent) for table in tables]
    for entry, table in zip(entries, tables, strict=True):
        if table.names:
            entry.names, entry.short_names = table.names, []
        entry.flags += [word for flag in table.flags.items() for word in _words_of(*flag)]
    return entries


def _words_of(name: str, value: object) -> list[str]:
    name = name.removeprefix("--")
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no-{name}"]
    values = value if isinstance(value, list) else [value]
    return [
        f"--{name}",
        *(json.dumps(x, default=str) if type(x) is dict else str(x) for x in values),
    ]
