"""Ministral 3's attention temperature, which grows with the position."""

from transformers import PreTrainedConfig

MODEL_TYPES = ("ministral3", "mistral4")


def spell_temperature_for_vllm(text_config: PreTrainedConfig) -> None:
    """vLLM reads only the key of Mistral's own params.json, and not transformers'."""
    rope = getattr(text_config, "rope_parameters", None) or {}
    if text_config.model_type in MODEL_TYPES and (beta := rope.get("llama_4_scaling_beta")):
        period = rope.get("original_max_position_embeddings", text_config.max_position_embeddings)
        text_config.llama_4_scaling = {"beta": beta, "original_max_position_embeddings": period}
