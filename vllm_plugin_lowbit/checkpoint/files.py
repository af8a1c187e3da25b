"""A checkpoint's files, as distinct from the tensors in them."""

import json
import zipfile
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from vllm_plugin_lowbit.formats import format_from_config
from vllm_plugin_lowbit.formats.base import Format
from vllm_plugin_lowbit.formats.stored import CheckpointError

# Where older quantizers put what is now config.json's quantization_config, and their method.
SEPARATE_CONFIGS = {
    "quant_config.json": "awq",
    "quantize_config.json": "gptq",
    "hf_quant_config.json": "modelopt",
}

LFS_POINTER = b"version https://git-lfs"
PICKLE = b"\x80"  # How torch.save's files began before they were zip archives.


def format_from_separate_config(file: Path) -> Format:
    config = {"quant_method": SEPARATE_CONFIGS[file.name], **read_json(file)}
    return format_from_config(config, file.name)


def read_json(file: Path) -> dict[str, Any]:
    check_not_a_pointer(file)
    try:
        content = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(
            f"{file} is not valid JSON ({error}). Correct it there. JSON allows no comments, and "
            "no comma before a closing bracket."
        ) from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{file} is not a JSON object, but {content!r:.60}. Correct it.")
    return content


def is_gguf(file: Path) -> bool:
    """By its first bytes too, since Ollama's files have no suffix."""
    return file.suffix == ".gguf" or _start_of(file).startswith(b"GGUF")


def check_weight_file(file: Path) -> None:
    check_not_a_pointer(file)
    problem = None
    if file.suffix == ".safetensors":
        try:
            safe_open(file, framework="pt")
        except SafetensorError as error:
            problem = str(error)
    elif not (_start_of(file).startswith(PICKLE) or zipfile.is_zipfile(file)):
        problem = "it is not a whole file of torch.save"
    if problem:
        raise CheckpointError(f"{file} is truncated or damaged ({problem}). Download it again.")


def check_not_a_pointer(file: Path) -> None:
    if _start_of(file) == LFS_POINTER:
        raise CheckpointError(
            f"{file} is a Git LFS pointer, not the file itself. Run `git lfs pull` there."
        )


def _start_of(file: Path) -> bytes:
    with file.open("rb") as stream:
        return stream.read(len(LFS_POINTER))
