"""Whether lowbit runs a model. One process may hold engines of both kinds."""

from vllm.config import ModelConfig

from vllm_plugin_lowbit.installation import NAME


def is_ours(model: ModelConfig | None) -> bool:
    return model is not None and model.quantization == NAME
