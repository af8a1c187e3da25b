"""Architectures that need operators which the CPU platform lacks."""

from vllm.config import ModelConfig


def refuse_unsupported(model: ModelConfig) -> None:
    """At start-up and by name, rather than by a missing operator at the first request."""
    needs = {
        "sparse attention": getattr(model.hf_text_config, "index_topk", None) is not None,
        "recurrent or linear-attention layers": model.is_hybrid or model.is_attention_free,
        "cross-attention": model.is_encoder_decoder,
    }
    if missing := [feature for feature, needed in needs.items() if needed]:
        raise NotImplementedError(
            f"lowbit cannot run {model.architecture} on a CPU: it uses {' and '.join(missing)}."
        )
