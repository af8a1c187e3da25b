"""`owner/repo:Q4_K_M`, as llama.cpp's users name a file on the Hugging Face hub."""

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import CacheNotFound, hf_hub_download, list_repo_files, scan_cache_dir
from huggingface_hub.utils import httpx

from vllm_plugin_lowbit.checkpoint.gguf.container import PART_NAME
from vllm_plugin_lowbit.formats.stored import CheckpointError

# What repositories keep beside a model, under the same tag: drafts, a vision tower, statistics.
COMPANION = re.compile(r"(?:^|[-._/])(?:mtp|dflash|eagle3|dspark|imatrix)(?=[-._/]|$)", re.I)


def download(
    repository: str, tag: str, revision: str | None, token: str | bool | None, cache: str | None
) -> Path:
    """Returns the first part of the one model whose name is `tag` or ends with it."""
    try:
        listed = list_repo_files(repository, revision=revision, token=token)
    except (OSError, httpx.TransportError) as error:
        for folder, cached in _cached_snapshots(repository, revision, cache):
            if _matching(_models_in(cached), tag):
                return folder / _files_of(repository, tag, cached)[0]
        raise CheckpointError(
            f"The hub's cache has no GGUF of {repository} that ends in {tag!r}, and the hub did "
            f"not list its files: {error}"
        ) from None
    parts = [
        hf_hub_download(repository, file, revision=revision, token=token, cache_dir=cache)
        for file in _files_of(repository, tag, listed)
    ]
    return Path(parts[0])


def download_first(
    choose: Callable[[list[str]], list[str]],
    repository: str,
    revision: str | None,
    token: str | bool | None,
    cache: str | None,
) -> Path | None:
    """Of the files that `choose` takes, if any. Without the hub, it looks in the hub's cache."""
    try:
        chosen = choose(list_repo_files(repository, revision=revision, token=token))
    except (OSError, httpx.TransportError):
        cached = _cached_snapshots(repository, revision, cache)
        return next((folder / name for folder, listed in cached for name in choose(listed)), None)
    options: Any = {"revision": revision, "token": token, "cache_dir": cache}
    return Path(hf_hub_download(repository, chosen[0], **options)) if chosen else None


def _cached_snapshots(
    repository: str, revision: str | None, cache: str | None
) -> Iterator[tuple[Path, list[str]]]:
    """Each with its files. Unless a revision is named, a file may have come from any."""
    try:
        repositories = scan_cache_dir(cache).repos
    except CacheNotFound:
        return
    snapshots = [
        snapshot
        for each in repositories
        if (each.repo_type, each.repo_id) == ("model", repository)
        for snapshot in each.revisions
        if revision in (None, snapshot.commit_hash, *snapshot.refs)
    ]
    for snapshot in sorted(snapshots, key=lambda s: ("main" not in s.refs, -s.last_modified)):
        folder = snapshot.snapshot_path
        yield folder, [file.file_path.relative_to(folder).as_posix() for file in snapshot.files]


def _files_of(repository: str, tag: str, listed: list[str]) -> list[str]:
    models = _models_in(listed)
    matching = _matching(models, tag)
    if len(matching) != 1:
        raise CheckpointError(
            f"{repository} has {len(matching)} GGUF models that end in {tag!r}. After the colon, "
            f"give the end of one of: {', '.join(matching or models) or '(it has none)'}."
        )
    return models[matching[0]]


def first_files_of_models(listed: list[str]) -> dict[str, str]:
    """By the model's name. A file that is another's name and a companion's word is left out."""
    models = _models_in(listed)
    return {
        name: files[0]
        for name, files in models.items()
        if COMPANION.sub("", name) not in models.keys() - {name}
    }


def _models_in(listed: list[str]) -> dict[str, list[str]]:
    models: dict[str, list[str]] = {}
    for file in sorted(listed):
        is_companion = "mmproj" in file.lower() or COMPANION.match(Path(file).name)
        if file.endswith(".gguf") and not is_companion:
            split = PART_NAME.fullmatch(file)
            name = split["stem"] if split else file.removesuffix(".gguf")
            models.setdefault(name, []).append(file)
    for name, files in models.items():
        if f"{name}.gguf" in files:  # Some repositories hold it both whole and split.
            models[name] = [f"{name}.gguf"]
    return models


def _matching(names: Iterable[str], tag: str) -> list[str]:
    """A model's own name may hold a word such as MTP, but its companion's then holds one more."""
    ending = re.compile(rf"(^|[-._/]){re.escape(tag.removesuffix('.gguf'))}$", re.IGNORECASE)
    words = {name: len(COMPANION.findall(name)) for name in names if ending.search(name)}
    return [name for name, count in words.items() if count == min(words.values())]
