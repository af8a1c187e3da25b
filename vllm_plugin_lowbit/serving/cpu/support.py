"""Architectures that need operators which the CPU platform lacks."""

from vllm.config import ModelConfig

GATED_DELTA_TYPES = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
LINEAR_HEADS, LINEAR_HEAD_MULTIPLE = ("linear_key_head_dim", "linear_value_head_dim"), 16


def refuse_unsupported(model: ModelConfig) -> None:
    """At start-up and by name, rather than by a missing operator at the first request."""
    is_recurrent = model.is_hybrid or model.is_attention_free
    is_qwen = model.hf_text_config.model_type in GATED_DELTA_TYPES
    needs = {
        "sparse attention": getattr(model.hf_text_config, "index_topk", None) is not None,
        "recurrent or linear-attention layers": is_recurrent and not is_qwen,
        "cross-attention": model.is_encoder_decoder,
        "attention that is not causal": model.attn_type == "encoder_only",
        f"linear-attention heads whose size is no multiple of {LINEAR_HEAD_MULTIPLE}": is_qwen
        and any(getattr(model.hf_text_config, key) % LINEAR_HEAD_MULTIPLE for key in LINEAR_HEADS),
    }
    if missing := [feature for feature, needed in needs.items() if needed]:
        name = next(iter(model.architectures), model.architecture)  # Not that of vLLM's class.
        raise NotImplementedError(
            f"lowbit cannot run {name} on a CPU: it uses {' and '.join(missing)}."
        )
