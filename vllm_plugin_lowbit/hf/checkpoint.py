"""Any checkpoint as a transformers config, a format and named tensors that are not yet read."""

import json
import zipfile
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import init_empty_weights
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)

from vllm_plugin_lowbit.formats import CheckpointError, Format, Unquantized, format_from_config
from vllm_plugin_lowbit.formats.files import (
    SEPARATE_CONFIGS,
    check_weight_file,
    format_from_separate_config,
    is_gguf,
)
from vllm_plugin_lowbit.formats.gguf import vocabulary
from vllm_plugin_lowbit.formats.gguf.format import Gguf
from vllm_plugin_lowbit.formats.gguf.model import GgufModel
from vllm_plugin_lowbit.formats.locating import find_lone_file
from vllm_plugin_lowbit.formats.model_config import take_quantization_settings
from vllm_plugin_lowbit.formats.torchao import QUANTIZATION_CONFIG, TorchaoFile

SECOND_COPIES = ["*/*", "consolidated*"]  # Of the weights, in a publisher's own layout.


class Checkpoint(NamedTuple):
    config: PreTrainedConfig
    generation: GenerationConfig | None
    format: Format
    tensors: dict[str, torch.Tensor]
    note: str | None = None

    def empty_model(self, dtype: torch.dtype) -> PreTrainedModel:
        """With any vision tower, so that an adapter's layers have the names that vLLM knows."""
        config = self.config
        sees = (
            hasattr(config, "vision_config")
            and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        )
        builder = AutoModelForImageTextToText if sees else AutoModelForCausalLM
        with init_empty_weights(include_buffers=False):
            return builder.from_config(config, dtype=dtype, trust_remote_code=False)


def open_checkpoint(name: str) -> Checkpoint:
    file = find_lone_file(name)
    if file is None:
        return _open_folder(Path(name).expanduser() if is_local(name) else _download(name))
    if is_gguf(file):
        return _open_gguf(GgufModel(file))
    tensors = dict(TorchaoFile(file).tensors())
    return Checkpoint(*_configs_in(file.parent), format_from_config(QUANTIZATION_CONFIG), tensors)


def is_local(name: str) -> bool:
    return name.startswith(("/", ".", "~")) or Path(name).exists()


def _download(name: str) -> Path:
    download = partial(snapshot_download, name, ignore_patterns=SECOND_COPIES)
    folder = Path(download(allow_patterns=["*.json", "*.safetensors"]))
    if not any(folder.glob("*.safetensors")):
        download(allow_patterns="*.bin")
    return folder


def _open_gguf(model: GgufModel) -> Checkpoint:
    token_ids: dict[str, Any] = vocabulary.token_ids(model)
    config = AutoConfig.for_model(**model.config() | token_ids)
    tensors = dict(model.tensors())
    return Checkpoint(config, GenerationConfig(**token_ids), Gguf(), tensors, model.lossy_note())


def _open_folder(folder: Path) -> Checkpoint:
    config, generation = _configs_in(folder)
    separate = [folder / name for name in SEPARATE_CONFIGS if (folder / name).exists()]
    if settings := take_quantization_settings(config):
        format_ = format_from_config(settings)
    else:
        format_ = format_from_separate_config(separate[0]) if separate else Unquantized()
    tensors: dict[str, torch.Tensor] = {}
    for file in _weight_files(folder):
        check_weight_file(file)
        more = load_file(file) if file.suffix == ".safetensors" else _load_pickled(file)
        if twice := sorted(more.keys() & tensors.keys()):
            raise CheckpointError(
                f"{twice[0]} is stored twice, the second time in {file}. Remove the weight files "
                "that do not belong to this checkpoint."
            )
        tensors |= more
    return Checkpoint(config, generation, format_, tensors)


def _load_pickled(file: Path) -> dict[str, torch.Tensor]:
    return torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))


def _configs_in(folder: Path) -> tuple[PreTrainedConfig, GenerationConfig | None]:
    if not (folder / "config.json").exists():
        raise CheckpointError(f"{folder / 'config.json'} does not exist.")
    has_generation = (folder / "generation_config.json").exists()
    generation = GenerationConfig.from_pretrained(folder) if has_generation else None
    settings, _ = PreTrainedConfig.get_config_dict(folder)
    if settings.get("model_type") == "kimi_k2":  # A name for DeepSeek-V3 that transformers lacks.
        return AutoConfig.for_model(**settings | {"model_type": "deepseek_v3"}), generation
    return AutoConfig.from_pretrained(folder, trust_remote_code=False), generation


def _weight_files(folder: Path) -> list[Path]:
    """Those that the index lists, since a folder may also hold another copy of the model."""
    for usual, pattern in (
        ("model.safetensors", "*.safetensors"),
        ("pytorch_model.bin", "*model*.bin"),
    ):
        if (folder / usual).exists():
            return [folder / usual]
        if (index := folder / f"{usual}.index.json").exists():
            listed = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            if absent := [name for name in listed if not (folder / name).exists()]:
                raise CheckpointError(f"{index} lists {absent[0]}, which is missing. Download it.")
            return [folder / name for name in listed]
        if files := sorted(folder.glob(pattern)):
            return files
    raise CheckpointError(f"{folder} has no .safetensors or .bin files of weights.")
