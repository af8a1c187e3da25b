"""What is known to hold for some families, by the names of their classes and model types."""

from vllm.config import ModelConfig

from vllm_plugin_lowbit.serving.models.recurrent import unsupported_recurrence

GATED_ACTIVATIONS = ("swiglu", "swigluoai", "geglu")  # vLLM's code for some families knows these.
# These are down(silu(gate(x)) * up(x)) and no more. Qwen's has a gate of its own.
PLAIN_SHARED_EXPERTS = ("DeepseekV2MLP", "Glm4MoeMLP", "Glm4MoeLiteMLP")
# A plan has all that these take of an image. Others use attributes that a text trial never sets.
PLAIN_IMAGES = {"idefics3", "smolvlm", "gemma3", "gemma4", "qwen3_5", "qwen3_5_moe"}
PLAIN_IMAGES |= {"qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"}
# In these, patches meet only in attention, over one image or what `cu_seqlens` lists.
TOWER_BLOCKS = (
    "Idefics2EncoderLayer",
    "SiglipEncoderLayer",
    "Qwen2VisionBlock",
    "Qwen2_5_VisionBlock",
    "Qwen3_VisionBlock",
    "Gemma4VisionEncoderLayer",
)
SPARSE_ARCHITECTURES = ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM")


def has_sparse_attention(model: ModelConfig) -> bool:
    return getattr(model.hf_text_config, "index_topk", None) is not None


def check_runs_on_a_cpu(model: ModelConfig, ranks: int) -> None:
    """At start-up and by name, rather than by a missing operator at the first request."""
    missing = []
    if has_sparse_attention(model) and model.architecture not in SPARSE_ARCHITECTURES:
        missing.append("another sparse attention than DeepSeek-V3.2's")
    if model.is_hybrid or model.is_attention_free:
        missing += unsupported_recurrence(model.hf_text_config, ranks)
    if model.is_encoder_decoder:
        missing.append("cross-attention")
    if missing:
        name = next(iter(model.architectures), model.architecture)  # Not that of vLLM's class.
        raise NotImplementedError(
            f"lowbit cannot run {name} on a CPU: it uses {' and '.join(missing)}."
        )
