"""A checkpoint's files, as distinct from the tensors in them."""

import json
from pathlib import Path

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


def format_from_separate_config(file: Path) -> Format:
    check_not_a_pointer(file)
    try:
        config = {"quant_method": SEPARATE_CONFIGS[file.name], **json.loads(file.read_bytes())}
    except (ValueError, TypeError) as error:
        raise CheckpointError(
            f"{file} is not a JSON object ({error}). Download it again."
        ) from None
    return format_from_config(config, file.name)


def is_gguf(file: Path) -> bool:
    """By its first bytes too, since Ollama's files have no suffix."""
    with file.open("rb") as stream:
        return file.suffix == ".gguf" or stream.read(4) == b"GGUF"


def check_weight_file(file: Path) -> None:
    check_not_a_pointer(file)
    if file.suffix == ".safetensors":
        try:
            safe_open(file, framework="pt")
        except SafetensorError as error:
            raise CheckpointError(
                f"{file} is truncated or damaged ({error}). Download it again."
            ) from None


def check_not_a_pointer(file: Path) -> None:
    with file.open("rb") as stream:
        if stream.read(len(LFS_POINTER)) == LFS_POINTER:
            raise CheckpointError(
                f"{file} is a Git LFS pointer, not the file itself. Run `git lfs pull` there."
            )
