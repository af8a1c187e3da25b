"""Any checkpoint as a transformers config, a format and named tensors that are not yet read."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import init_empty_weights
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)

from vllm_plugin_lowbit.checkpoint.files import (
    SEPARATE_CONFIGS,
    format_from_separate_config,
    is_gguf,
    read_json,
)
from vllm_plugin_lowbit.checkpoint.folder import ModelFolder, read_tensors
from vllm_plugin_lowbit.checkpoint.gguf import sampling, vocabulary
from vllm_plugin_lowbit.checkpoint.gguf.model import GgufModel
from vllm_plugin_lowbit.checkpoint.locating import find_lone_file
from vllm_plugin_lowbit.checkpoint.model_config import (
    check_activations,
    take_quantization_settings,
    unneeded_tensors,
)
from vllm_plugin_lowbit.checkpoint.text_files import GENERATION, MODEL_FILES, check_text_files
from vllm_plugin_lowbit.checkpoint.torchao import QUANTIZATION_CONFIG, TorchaoFile
from vllm_plugin_lowbit.formats import CheckpointError, Format, Unquantized, format_from_config
from vllm_plugin_lowbit.formats.gguf.format import Gguf


class Checkpoint(NamedTuple):
    config: PreTrainedConfig
    generation: GenerationConfig | None
    format: Format
    tensors: dict[str, torch.Tensor]
    note: str | None = None

    def empty_model(self, dtype: torch.dtype) -> PreTrainedModel:
        """With any vision tower, so that an adapter's layers have the names that vLLM knows."""
        builder = AutoModelForImageTextToText if _sees(self.config) else AutoModelForCausalLM
        with init_empty_weights(include_buffers=False):
            return builder.from_config(self.config, dtype=dtype, trust_remote_code=False)


def open_checkpoint(name: str) -> Checkpoint:
    file = find_lone_file(name)
    if file is None:
        return _open_folder(ModelFolder.find(name))
    if is_gguf(file):
        return _open_gguf(GgufModel(file))
    ModelFolder.find(str(file.absolute().parent)).check_has_config()
    tensors = dict(TorchaoFile(file).tensors())
    return Checkpoint(*_configs_in(file.parent), format_from_config(QUANTIZATION_CONFIG), tensors)


def _open_gguf(model: GgufModel) -> Checkpoint:
    token_ids: dict[str, Any] = vocabulary.token_ids(model)
    config = AutoConfig.for_model(**model.config() | token_ids)
    tensors = dict(model.tensors())
    generation = GenerationConfig(**token_ids | sampling.sampling_defaults(model.file))
    return Checkpoint(config, generation, Gguf(), tensors, model.warning())


def _open_folder(folder: ModelFolder) -> Checkpoint:
    """The configs come first, so that nothing large is fetched for a model that cannot load."""
    folder.check_has_config()
    config, generation = _configs_in(folder.path)
    separate = [folder.path / name for name in SEPARATE_CONFIGS if name in folder.names]
    if settings := take_quantization_settings(config):
        format_ = format_from_config(settings)
    else:
        format_ = format_from_separate_config(separate[0]) if separate else Unquantized()
    stored, unneeded = read_tensors(folder.weight_files()), unneeded_tensors(config)
    tensors = {name: tensor for name, tensor in stored.items() if not unneeded.search(name)}
    return Checkpoint(config, generation, format_, tensors, format_.note)


def _configs_in(folder: Path) -> tuple[PreTrainedConfig, GenerationConfig | None]:
    check_text_files(folder, MODEL_FILES)
    file = folder / "config.json"
    settings = read_json(file)
    try:
        if settings.get("model_type") == "kimi_k2":  # DeepSeek-V3's name, which transformers lacks.
            config = AutoConfig.for_model(**settings | {"model_type": "deepseek_v3"})
        else:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # Each family checks its config in its own way.
        raise CheckpointError(f"transformers cannot read {file}: {error}") from error
    check_activations(config, str(file))
    if not _sees(config) and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise CheckpointError(
            f"model_type in {file} is {config.model_type!r}, which is no causal language model."
        )
    has_generation = (folder / GENERATION).exists()
    return config, GenerationConfig.from_pretrained(folder) if has_generation else None


def _sees(config: PreTrainedConfig) -> bool:
    return hasattr(config, "vision_config") and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
