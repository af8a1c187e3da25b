"""Which of a model's files the engine reads, and the sizes of what they hold."""

import contextlib
import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

import torch
from vllm import envs
from vllm.config import ModelConfig
from vllm.transformers_utils.config import get_safetensors_params_metadata
from vllm.transformers_utils.utils import maybe_model_redirect

from vllm_plugin_lowbit.checkpoint.folder import ModelFolder, is_local, read_tensors
from vllm_plugin_lowbit.formats import CheckpointError

# The values of --load-format that name no other layout of files.
USUAL_FORMATS = ("auto", "hf")
SAFETENSORS_FORMATS = ("safetensors", "fastsafetensors", "instanttensor")


class StoredSize(NamedTuple):
    shape: tuple[int, ...]
    bytes: int
    is_fp32: bool


def find_folder(model: str, **hub_options: Any) -> ModelFolder | None:
    """None for what only vLLM can fetch, or whose absence it explains."""
    model = maybe_model_redirect(model)
    if is_local(model):
        return None if Path(model).is_file() else ModelFolder.find(model)
    if not envs.VLLM_USE_MODELSCOPE:
        with contextlib.suppress(Exception):
            return ModelFolder.find(model, **hub_options)
    return None


def has_usual_files(folder: ModelFolder, load_format: str) -> bool:
    """Otherwise vLLM chooses them: it reads Mistral's own layout, and some models' subfolders."""
    names = folder.names | {f"*/{file.name}" for file in folder.path.glob("*/*.safetensors")}
    found = fnmatch.filter(names, "*.safetensors")
    is_mistrals = "params.json" in names and fnmatch.filter(found, "consolidated*")
    is_nested = found and all("/" in name for name in found)
    if is_nested or (is_mistrals and load_format == "auto"):
        return False
    return load_format in USUAL_FORMATS or (load_format in SAFETENSORS_FORMATS and bool(found))


def stored_sizes(model: ModelConfig) -> dict[str, StoredSize]:
    """Empty where they cannot be known, or the weights are a lone file."""
    if not Path(model.model).is_dir():
        headers = get_safetensors_params_metadata(model.model, revision=model.revision)
        return {
            name: StoredSize(tuple(header["shape"]), end - start, header["dtype"] == "F32")
            for name, header in headers.items()
            if name != "__metadata__"
            for start, end in [header["data_offsets"]]
        }
    folder = ModelFolder.find(model.model)
    try:
        own = fnmatch.filter(folder.names, "consolidated*.safetensors")
        is_usual = has_usual_files(folder, "auto")
        files = folder.weight_files() if is_usual else [folder.path / name for name in own]
        tensors = read_tensors(files, "meta")
    except CheckpointError:  # The loader says why, if it needs these files.
        return {}
    return {
        name: StoredSize(tuple(each.shape), each.nbytes, each.dtype == torch.float32)
        for name, each in tensors.items()
    }
