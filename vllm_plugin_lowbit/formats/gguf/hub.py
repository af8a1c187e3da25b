"""`owner/repo:Q4_K_M`, as llama.cpp's users name a file on the Hugging Face hub."""

import re
from pathlib import Path

from huggingface_hub import hf_hub_download, list_repo_files

from vllm_plugin_lowbit.formats.gguf.container import PART_NAME
from vllm_plugin_lowbit.formats.stored import CheckpointError


def download(
    repository: str, tag: str, revision: str | None, token: str | bool | None, cache: str | None
) -> Path:
    """Returns the first part of the one model whose name is `tag` or ends with it."""
    models: dict[str, list[str]] = {}
    for file in sorted(list_repo_files(repository, revision=revision, token=token)):
        if file.endswith(".gguf") and "mmproj" not in file:
            split = PART_NAME.fullmatch(file)
            models.setdefault(split["stem"] if split else file.removesuffix(".gguf"), []).append(
                file
            )
    ending = re.compile(rf"(^|[-._/]){re.escape(tag.removesuffix('.gguf'))}$", re.IGNORECASE)
    matching = [name for name in models if ending.search(name)]
    if len(matching) != 1:
        raise CheckpointError(
            f"{repository} has {len(matching)} GGUF models that end in {tag!r}. After the colon, "
            f"give the end of one of: {', '.join(matching or models) or '(it has none)'}."
        )
    whole = f"{matching[0]}.gguf"  # Some repositories hold it both whole and split.
    files = [whole] if whole in models[matching[0]] else models[matching[0]]
    parts = [
        hf_hub_download(repository, file, revision=revision, token=token, cache_dir=cache)
        for file in files
    ]
    return Path(parts[0])
