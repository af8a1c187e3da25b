"""RoBERTa's positions. Importing this replaces vLLM's hook for the config of XLM-RoBERTa."""

from vllm.config import ModelConfig
from vllm.model_executor.models import config as hooks

from vllm_plugin_lowbit.serving.log_lines import REPLACED_CONFIG_HOOK


class RobertaConfigHook(hooks.JinaRobertaModelConfig):
    @staticmethod
    def verify_and_update_model_config(model_config: ModelConfig) -> None:
        """transformers no longer writes the key, and vLLM would stop without it."""
        if not hasattr(model_config.hf_config, "position_embedding_type"):
            model_config.hf_config.position_embedding_type = "absolute"
        hooks.JinaRobertaModelConfig.verify_and_update_model_config(model_config)


with REPLACED_CONFIG_HOOK.dropped():
    hooks.register_model_config("XLMRobertaModel", RobertaConfigHook)


def keep_within_positions(model: ModelConfig) -> None:
    """RoBERTa counts from after its padding id. Only a tokenizer's own limit would tell vLLM so."""
    config = model.hf_config
    is_absolute = getattr(config, "position_embedding_type", "absolute") == "absolute"
    if config.model_type in ("roberta", "xlm-roberta", "camembert", "mpnet") and is_absolute:
        usable = config.max_position_embeddings - config.pad_token_id - 1
        model.max_model_len = min(model.max_model_len, usable)
