"""Finding a folder or a repository, and which of its files are the model's."""

import contextlib
import fnmatch
import glob
import os
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import list_repo_files, snapshot_download

from vllm_plugin_lowbit.checkpoint.text_files import read_json
from vllm_plugin_lowbit.formats import CheckpointError, Format, Unquantized, format_from_config

# Where older quantizers put config.json's quantization_config, and their method.
SEPARATE_CONFIGS = {
    "quant_config.json": "awq",
    "quantize_config.json": "gptq",
    "hf_quant_config.json": "modelopt",
}
USUAL_NAMES = ("model.safetensors", "pytorch_model.bin")
SHARD = re.compile(r"(?P<stem>.+)-(?P<number>\d+)-of-(?P<count>\d+)(?P<suffix>\.\w+)")
# What PEFT and trainers leave beside a model, and the copy in Mistral's own layout.
NOT_THE_MODEL = re.compile(
    r"\.|adapter|consolidated|optimizer|scheduler|scaler|rng_state|training_args|openvino"
)


class ModelFolder(NamedTuple):
    """A local folder, or the hub's cache of a repository whose weights may not be there yet."""

    path: Path
    names: frozenset[str]
    request: dict[str, Any] | None = None  # What the hub is asked.

    @classmethod
    def find(cls, model: str, **hub_options: Any) -> "ModelFolder":
        """From the hub it fetches only the small files."""
        if is_local(model):
            path = Path(model).expanduser()
            if not path.is_dir():
                raise CheckpointError(f"{path} does not exist.")
            return cls(path, _names_in(path))
        request = {"repo_id": model, **hub_options}
        small = ["*.json", "*.jinja"]
        path = Path(snapshot_download(**request, allow_patterns=small, ignore_patterns="*/*"))
        try:
            asked = {key: request.get(key) for key in ("revision", "token")}
            return cls(path, frozenset(list_repo_files(model, **asked)), request)
        except Exception:  # Without the hub, a cache that has the weights will do.
            with contextlib.suppress(CheckpointError):
                if (cached := cls(path, _names_in(path), request)).weight_names():
                    return cached
            raise

    def check_has_config(self) -> None:
        if "config.json" in self.names:
            return
        where = self.request["repo_id"] if self.request else self.path
        fix = "Name a model's own folder or repository."
        if "adapter_config.json" in self.names:
            fix = "It is an adapter: name its base model."
        elif self.request and (files := sorted(fnmatch.filter(self.names, "*.gguf"))):
            fix = f"To use a GGUF, name the file: {where}:{files[0]}"
        raise CheckpointError(f"{where} has no config.json. {fix}")

    def separate_format(self) -> Format:
        """For a model whose config.json names none."""
        for name, method in SEPARATE_CONFIGS.items():
            if name in self.names:
                settings = {"quant_method": method, **read_json(self.path / name)}
                return format_from_config(settings, name)
        return Unquantized()

    def weight_names(self) -> list[str]:
        """A folder may also hold an adapter, a second copy, or the index of an earlier one."""
        for usual in USUAL_NAMES:
            if names := self._under_usual_name(usual):
                return names
        others = [name for name in self.names if "/" not in name and not NOT_THE_MODEL.match(name)]
        for pattern in ("*.safetensors", "*.bin", "*.pt"):
            if names := sorted(fnmatch.filter(others, pattern)):
                return self._whole_set_of_shards(names) or names
        raise CheckpointError(
            f"{self.path} has no .safetensors or .bin files of a model's weights."
        )

    def weight_files(self) -> list[Path]:
        """It downloads them if need be."""
        names = self.weight_names()
        if self.request:
            snapshot_download(**self.request, allow_patterns=list(map(glob.escape, names)))
        return [self.path / name for name in names]

    def fetch(self, *patterns: str) -> list[str]:
        """The names of the files that match, which it downloads if need be."""
        if self.request:
            wanted = (n for n in self.names for each in patterns if Path("/", n).match(f"/{each}"))
            snapshot_download(**self.request, allow_patterns=list(map(glob.escape, wanted)))
        found = (file for each in patterns for file in self.path.glob(each) if file.is_file())
        return sorted({str(file.relative_to(self.path)) for file in found})

    def _under_usual_name(self, usual: str) -> list[str]:
        index = f"{usual}.index.json"
        listed = _files_listed_in(self.path / index) if index in self.names else []
        absent = [name for name in listed if not self._has(name)]
        if usual in self.names and usual not in listed:
            if listed and not absent:
                warnings.warn(
                    f"{self.path} holds the model twice. Like transformers, lowbit reads {usual} "
                    f"and not the files in {index}. Remove the copy that you do not want.",
                    stacklevel=2,
                )
            return [usual]
        if listed and not absent:
            return listed
        stem, suffix = usual.split(".")
        shards = fnmatch.filter(self.names, f"{stem}-*-of-*.{suffix}")
        if absent and (absent != listed or not shards):
            raise CheckpointError(
                f"{self.path / index} lists {absent[0]}, which is missing. Download it."
            )
        return self._whole_set_of_shards(shards)

    def _whole_set_of_shards(self, names: Iterable[str]) -> list[str]:
        shards = sorted(filter(None, map(SHARD.fullmatch, names)), key=lambda each: each.string)
        if not shards:
            return []
        first, numbers = shards[0], {int(shard["number"]) for shard in shards}
        if other := next((each for each in shards if each["count"] != first["count"]), None):
            raise CheckpointError(
                f"{self.path} has both {first.string} and {other.string}, and no index that fits "
                "either. Remove the weight files that do not belong to this checkpoint."
            )
        if absent := next((n for n in range(1, int(first["count"]) + 1) if n not in numbers), 0):
            number = str(absent).zfill(len(first["number"]))
            name = f"{first['stem']}-{number}-of-{first['count']}{first['suffix']}"
            if 0 not in numbers or absent < int(first["count"]):  # Some tools count from 0.
                raise CheckpointError(f"{self.path / name} is missing. Download it.")
        return [shard.string for shard in shards]

    def _has(self, name: str) -> bool:
        return name in self.names or (self.path / name).is_file()


def is_local(model: str) -> bool:
    return model.startswith(("/", ".", "~")) or Path(model).exists()


def _names_in(folder: Path) -> frozenset[str]:
    return frozenset(file.name for file in folder.glob("*") if file.is_file())


def _files_listed_in(index: Path) -> list[str]:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(each, str) for each in places.values()):
        raise CheckpointError(f"{index} has no weight_map from tensors to files. Remove it.")
    names = sorted(set(map(os.path.normpath, places.values())))
    if outside := [name for name in names if name.startswith(("/", "../"))]:
        raise CheckpointError(f"{index} lists {outside[0]}, outside its folder. Correct it there.")
    return names
