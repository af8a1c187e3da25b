"""Telling what a file is by its first bytes."""

from pathlib import Path

from vllm_plugin_lowbit.formats.stored import CheckpointError


def starts_with(file: Path, start: bytes) -> bool:
    with file.open("rb") as stream:
        return stream.read(len(start)) == start


def check_not_a_pointer(file: Path) -> None:
    if starts_with(file, b"version https://git-lfs"):
        raise CheckpointError(
            f"{file} is a Git LFS pointer, not the file itself. Run `git lfs pull` there."
        )
