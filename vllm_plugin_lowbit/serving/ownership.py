"""Whether lowbit runs a model. One process may hold engines of both kinds."""

from typing import Any

from vllm.config import ModelConfig, VllmConfig
from vllm.platforms import current_platform

from vllm_plugin_lowbit.installation import NAME


def is_our_platform() -> bool:
    return getattr(type(current_platform), "runs_only_lowbit", False)


def will_be_ours(quantization: str | None) -> bool:
    """Before there is a config: if the user asks for lowbit, or nothing else could run here."""
    return quantization == NAME or is_our_platform()


def is_ours(model: ModelConfig | None) -> bool:
    return model is not None and model.quantization == NAME


def has_our_scheduler(config: VllmConfig) -> bool:
    return str(config.scheduler_config.scheduler_cls).startswith("vllm_plugin_lowbit.")


def runs_ours(part: Any) -> bool:
    """For any part of vLLM that holds its model's config, or its engine's."""
    return is_ours(getattr(part, "model_config", None) or part.vllm_config.model_config)


def our_options(additional_config: object) -> object:
    """What the user has written for lowbit in vLLM's setting, which need not be a dict."""
    return additional_config.get(NAME, {}) if isinstance(additional_config, dict) else {}
