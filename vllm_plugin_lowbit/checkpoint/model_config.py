"""What a model's config.json says, under any of its spellings."""

from collections.abc import Collection
from typing import Any

from transformers import AutoConfig, GenerationConfig, PreTrainedConfig
from transformers.models.auto import modeling_auto

from vllm_plugin_lowbit.checkpoint import text_files
from vllm_plugin_lowbit.checkpoint.folder import ModelFolder
from vllm_plugin_lowbit.formats.stored import CheckpointError

# transformers' own key, then that of older compressed-tensors exports, then MLX's.
QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")
ACTIVATION_KEYS = ("hidden_act", "hidden_activation", "activation_function")
SUPPRESSED = "lowbit_suppressed_tokens"  # Our own key, for the tokens that a GGUF file forbids.


def read_configs(folder: ModelFolder) -> tuple[PreTrainedConfig, GenerationConfig | None]:
    folder.check_has_config()
    text_files.check_text_files(folder.path, text_files.MODEL_FILES)
    file = folder.path / "config.json"
    settings = text_files.read_json(file)
    try:
        if settings.get("model_type") == "kimi_k2":  # DeepSeek-V3's name, which transformers lacks.
            config = AutoConfig.for_model(**settings | {"model_type": "deepseek_v3"})
        else:
            config = AutoConfig.from_pretrained(folder.path, trust_remote_code=False)
    except Exception as error:  # Each family checks its config in its own way.
        raise CheckpointError(f"transformers cannot read {file}: {error}") from error
    check_activations(config, str(file))
    if not takes_images(config) and type(config) not in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise CheckpointError(
            f"model_type in {file} is {config.model_type!r}, which is no causal language model."
        )
    has_generation = (folder.path / text_files.GENERATION).exists()
    return config, GenerationConfig.from_pretrained(folder.path) if has_generation else None


def take_quantization_settings(config: PreTrainedConfig) -> dict[str, Any] | None:
    """Removes every copy of them from a transformers config, and returns the one that counts."""
    found = [
        vars(owner).pop(key)
        for key in QUANTIZATION_KEYS
        for owner in (config, config.get_text_config())
        if isinstance(vars(owner).get(key), dict)
    ]
    return next(filter(None, found), None)


def check_activations(config: PreTrainedConfig, source: str, also: Collection[str] = ()) -> None:
    """Only where the family's own default shows that it takes one of transformers' names."""
    from transformers.activations import ACT2CLS

    parts = [getattr(config, name, None) for name in getattr(config, "sub_configs", ())]
    for owner in (config, *parts):
        for key in ACTIVATION_KEYS:
            usual, found = getattr(type(owner), key, None), getattr(owner, key, None)
            if usual not in ACT2CLS or not isinstance(found, str) or found in (*ACT2CLS, *also):
                continue
            raise CheckpointError(
                f"{key} in {source} is {found!r:.100}, which is no known activation. This "
                f"family's usual one is {usual!r}. Correct it there."
            )


def takes_images(config: PreTrainedConfig) -> bool:
    builders = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return hasattr(config, "vision_config") and type(config) in builders
