"""Checking and reading a file of tensors: safetensors, or a plain pickle of torch's."""

import zipfile
from pathlib import Path
from typing import TypeVar

import torch
from safetensors import SafetensorError, safe_open

from vllm_plugin_lowbit.formats.stored import CheckpointError

Stored = TypeVar("Stored")
PICKLE = b"\x80"  # How torch.save's files began before they were zip archives.


def open_weight_file(file: Path) -> safe_open | None:
    """None for a pickle, which is only checked to be whole."""
    check_not_a_pointer(file)
    if file.suffix == ".safetensors":
        try:
            return safe_open(file, framework="pt")
        except SafetensorError as error:
            problem = str(error)
    elif starts_with(file, PICKLE) or zipfile.is_zipfile(file):
        return None
    else:
        problem = "it is not a whole file of torch.save"
    raise CheckpointError(f"{file} is truncated or damaged ({problem}). Download it again.")


def read_tensors(file: Path, device: str = "cpu") -> dict[str, torch.Tensor]:
    """Mapped, and so not read yet. `device` is for old pickles, which cannot be mapped."""
    opened = open_weight_file(file)
    return opened.get_tensors() if opened else _load_pickled(file, device)


def joined(by_file: dict[Path, dict[str, Stored]]) -> dict[str, Stored]:
    """What all the files hold, by the names of the tensors."""
    whole: dict[str, Stored] = {}
    for file, more in by_file.items():
        if twice := sorted(more.keys() & whole.keys()):
            raise CheckpointError(
                f"{twice[0]} is stored twice, the second time in {file}. Remove the weight files "
                "that do not belong to this checkpoint."
            )
        whole |= more
    return whole


def _load_pickled(file: Path, device: str) -> dict[str, torch.Tensor]:
    fix = "Remove it if it does not belong to this checkpoint, or convert it to safetensors."
    try:
        found = torch.load(file, device, weights_only=True, mmap=zipfile.is_zipfile(file))
    except Exception as error:  # Unpickling raises many kinds.
        raise CheckpointError(
            f"{file} cannot be read as plain tensors ({type(error).__name__}). {fix}"
        ) from error
    if not isinstance(found, dict) or not all(map(torch.is_tensor, found.values())):
        raise CheckpointError(f"{file} holds something other than tensors by name. {fix}")
    return found


def starts_with(file: Path, start: bytes) -> bool:
    with file.open("rb") as stream:
        return stream.read(len(start)) == start


def check_not_a_pointer(file: Path) -> None:
    if starts_with(file, b"version https://git-lfs"):
        raise CheckpointError(
            f"{file} is a Git LFS pointer, not the file itself. Run `git lfs pull` there."
        )
