"""Whether lowbit runs a model. One process may hold engines of both kinds."""

from vllm.config import ModelConfig
from vllm.platforms import current_platform

from vllm_plugin_lowbit.installation import NAME


def is_our_platform() -> bool:
    return getattr(type(current_platform), "runs_only_lowbit", False)


def will_be_ours(quantization: str | None) -> bool:
    """Before there is a config: if the user asks for lowbit, or nothing else could run here."""
    return quantization == NAME or is_our_platform()


def is_ours(model: ModelConfig | None) -> bool:
    return model is not None and model.quantization == NAME
