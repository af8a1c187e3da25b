"""Makes vLLM read the keys of config.json that it knows only under other names.

A config parser is vLLM's hook, but it runs before `--hf-overrides`, which may set the same keys.
This can go when vLLM reads `llama_4_scaling_beta`, and MLX's `quantization`, and knows that
transformers no longer writes RoBERTa's `position_embedding_type`.
"""

from collections.abc import Callable

from vllm.config import ModelConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.models.config import JinaRobertaModelConfig

from vllm_plugin_lowbit.checkpoint.model_config import check_activations, take_quantization_settings
from vllm_plugin_lowbit.installation import NAME
from vllm_plugin_lowbit.serving.ownership import will_be_ours
from vllm_plugin_lowbit.serving.patches.attention_temperature import spell_temperature_for_vllm
from vllm_plugin_lowbit.serving.patches.rope_overrides import complete_rope_overrides
from vllm_plugin_lowbit.serving.patching import patch

GATED_ACTIVATIONS = ("swiglu", "swigluoai", "geglu")  # vLLM's code for some families knows these.


@patch(EngineArgs, where=lambda self: will_be_ours(self.quantization))
def create_model_config(stock: Callable, self: EngineArgs) -> ModelConfig:
    complete_rope_overrides(self)
    model = stock(self)
    source = f"{model.hf_config_path or model.model}/config.json"
    check_activations(model.hf_config, source, GATED_ACTIVATIONS)
    spell_temperature_for_vllm(model.hf_text_config)
    _keep_within_positions(model)
    has_usual_key = model.model_arch_config.quantization_config is not None
    if not has_usual_key and (settings := take_quantization_settings(model.hf_config)):
        model.hf_config.quantization_config = settings
        model.quantization = NAME
    return model


def _keep_within_positions(model: ModelConfig) -> None:
    """RoBERTa counts from after its padding id. Only a tokenizer's own limit would tell vLLM so."""
    config = model.hf_config
    is_absolute = getattr(config, "position_embedding_type", "absolute") == "absolute"
    if config.model_type in ("roberta", "xlm-roberta", "camembert") and is_absolute:
        usable = config.max_position_embeddings - config.pad_token_id - 1
        model.max_model_len = min(model.max_model_len, usable)


@patch(JinaRobertaModelConfig, where=lambda model: will_be_ours(model.quantization))
def verify_and_update_model_config(stock: Callable, model_config: ModelConfig) -> None:
    vars(model_config.hf_config).setdefault("position_embedding_type", "absolute")
    stock(model_config)
