"""Reads the two files of a PEFT adapter, and refuses what would not be served as trained.

Errors name a file without its folder, since the server blanks out whole paths.
"""

import hashlib
import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
import safetensors.torch
import torch

from vllm_plugin_lowbit.checkpoint.weight_files import check_not_a_pointer
from vllm_plugin_lowbit.formats.stored import CheckpointError

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
READERS: dict[str, Callable[[bytes], Any]] = {
    WEIGHTS: safetensors.torch.load,
    **dict.fromkeys(
        ("adapter_model.bin", "adapter_model.pt"),
        lambda data: torch.load(io.BytesIO(data), map_location="cpu", weights_only=True),
    ),
}

# Variants whose result is not the base layer's plus a scaled product of the two factors.
UNSUPPORTED_KEYS = {
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "trainable_token_indices",
    "use_bdlora",
    "use_dora",
    "use_qalora",
}
# These describe the training, or choose layers, which the stored tensors already show.
HARMLESS_KEYS = {
    *("auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision"),
    *("exclude_modules", "layers_pattern", "layers_to_transform", "target_parameters"),
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
    *("fan_in_fan_out", "lora_dropout", "megatron_config", "megatron_core", "runtime_config"),
    *("monteclora_config", "qalora_group_size", "velora_config"),
}

Alpha = Annotated[float, pydantic.Field(allow_inf_nan=False)]


class AdapterConfig(pydantic.BaseModel, strict=True):
    """The keys that are used. vLLM's own checks of them come on top."""

    peft_type: Literal["LORA"] = "LORA"
    r: pydantic.PositiveInt
    lora_alpha: Alpha
    rank_pattern: dict[str, pydantic.PositiveInt] = {}
    alpha_pattern: dict[str, Alpha] = {}
    use_rslora: bool = False
    bias: Literal["none"] = "none"
    init_lora_weights: bool | str = True
    ensure_weight_tying: bool = False
    target_modules: list[str] | str = []
    modules_to_save: list[str] | None = None
    task_type: str | None = None


class AdapterFiles(NamedTuple):
    config: AdapterConfig
    tensors: dict[str, torch.Tensor]
    digest: str
    warning: str | None = None


def read_peft_adapter(folder: Path) -> AdapterFiles:
    """Each file is read once and whole, so that a trainer may overwrite it afterwards."""
    text = _read(folder / CONFIG)
    config, warning = _parse_config(folder / CONFIG, text)
    file = next((folder / name for name in READERS if (folder / name).exists()), None)
    if file is None:
        raise ValueError("It has no adapter_model.safetensors. Save it again with PEFT.")
    data = _read(file)
    try:
        tensors = {name: each.detach() for name, each in READERS[file.name](data).items()}
    except Exception as error:  # A damaged pickle can raise anything.
        raise ValueError(
            f"{file.name} is truncated or damaged ({error}). Save or copy it again."
        ) from None
    digest = hashlib.sha256(text)
    digest.update(data)
    return AdapterFiles(config, tensors, digest.hexdigest(), warning)


def _read(file: Path) -> bytes:
    try:
        check_not_a_pointer(file)
        return file.read_bytes()
    except CheckpointError as error:
        raise ValueError(str(error).replace(str(file), file.name)) from None
    except PermissionError:
        raise ValueError(
            f"{file.name} is not readable by the user who runs the engine. Change its permissions."
        ) from None


def _parse_config(file: Path, text: bytes) -> tuple[AdapterConfig, str | None]:
    try:
        given = {key: value for key, value in json.loads(text).items() if value is not None}
    except (ValueError, AttributeError) as error:
        raise ValueError(f"{file.name} is not a JSON object ({error}). Correct it.") from None
    try:
        config = AdapterConfig.model_validate(given)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        key = str(first["loc"][0])
        found = f'has "{key}": {json.dumps(given[key])}' if key in given else f'lacks "{key}"'
        raise ValueError(f"{file.name} {found}. {first['msg']}.") from None
    in_effect = {key for key, value in given.items() if value}
    if unsupported := sorted(in_effect & UNSUPPORTED_KEYS):
        raise ValueError(
            f'{file.name} sets "{unsupported[0]}", but only plain LoRA can be served. Train the '
            "adapter without it."
        )
    if unknown := sorted(in_effect - HARMLESS_KEYS - AdapterConfig.model_fields.keys()):
        return config, f"{file} has keys that are unknown and not used: {unknown}."
    return config, None
