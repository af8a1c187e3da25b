"""The fate of a key that nothing has read: it is harmless, refused, or named in a warning."""

import re

import numpy as np

from vllm_plugin_lowbit.checkpoint.gguf import sampling, vocabulary
from vllm_plugin_lowbit.checkpoint.gguf.container import Container
from vllm_plugin_lowbit.checkpoint.gguf.settings import Settings

# These patterns follow the architecture's name and a dot.
HARMLESS_IN_A_MODEL = (
    # The tensors' shapes say the same, and are checked.
    r"vocab_size.*",
    r"feed_forward_length",
    r"dense_\d_feat_(in|out)",
    r"expert_.*feed_forward_length",
    r"expert_shared_count",
    r"attention\.head_dim",
    r"attention\.value_length.*",
    # Only text is served.
    r"vision.*",
    r"audio.*",
    r"mm[._].*",
    r"image_token_.*",
    r"spatial_merge_size",
    r"n_deepstack_layers",
    r"deepstack_mapping",
    r"mrope_sections",
    r"rope\.mrope_.*",
    r"rope\.(section_order|dimension_sections)",
    # They belong to a kind of scaling or of norm that this model does not have.
    r"rope\.scaling\.original_context_length",
    r"rope\.scaling\..*beta_(fast|slow)",
    r"rope\.scaling\.yarn_truncate",
    r"attention\.layer_norm_epsilon",
    # Remarks.
    r"rope\.scaling\.finetuned",
    r"tensor_data_layout",
)
HARMLESS = (
    # About the file, and who made it.
    r"GGUF\..*",
    r"general\.(?!sampling).*",
    r"split\..*",
    r"quantize\..*",
    r"training\..*",
    r"mradermacher\..*",
    r"clip\..*",
    # Markers that no prompt or answer needs by their role.
    r"tokenizer\.ggml\.(seperator|separator|sep|cls|mask|prefix|suffix|middle)_token_ids?",
    r"tokenizer\.ggml\.fim_(pre|suf|mid)_token_id",
    r"tokenizer\.ggml\.(bos|padding|unknown)_token_ids",
    r"tokenizer\.ggml\.add_(sep|seperator|cls|mask|padding|unknown)_token",
    r"tokenizer\.ggml\.token_type_count",
    # Other keys say the same.
    r"tokenizer\.chat_templates",
    r"tokenizer\.huggingface\.json",
    # They tune a sampler that has a key of its own.
    r"general\.sampling\.(mirostat_(tau|eta)|xtc_threshold)",
    # It would take the space out of "a ." in an answer.
    r"tokenizer\.ggml\.clean_spaces",
)
# Without effect at these values. At any other they are named, as every unknown key is.
IDLE = {
    "tokenizer.ggml.remove_extra_whitespaces": (False,),
    "general.sampling.mirostat": (0,),
    "general.sampling.xtc_probability": (0,),
    "general.sampling.penalty_last_n": (-1,),
}
ROTATED_WEIGHTS = "prism.hadamard."


def _neutral_values(s: Settings, is_gemma: bool) -> dict[str, tuple]:
    """Keys that are known to change results, and the values at which they do not."""
    window_head_size = getattr(s, "window_head_size", s.head_size)
    return {
        "attention.causal": (True,),
        "hidden_activation": ("gelu_pytorch_tanh",) if is_gemma else ("silu", "swish", "swiglu"),
        "attention.scale": (0,) if is_gemma else (0, float(np.float32(s.head_size**-0.5))),
        "attention.output_scale": (0, 1),
        "attention.value_scale": (0, 1),
        "attention.clamp_kqv": (0,),
        "attention.max_alibi_bias": (0,),
        "attention.temperature_scale": (0,),
        "attention.key_length_swa": (window_head_size,),
        "attention.shared_kv_layers": (0,),
        "attention.rope_pattern": ([True] * s.blocks,),
        "attn_logit_softcapping": (0,),
        "final_logit_softcapping": (0,),
        "router_logit_softcapping": (0,),
        "logit_scale": (0, 1),
        "embedding_scale": (0, 1),
        "residual_scale": (0, 1),
        "embedding_length_out": (0, s.hidden),
        "use_parallel_residual": (False,),
        "num_loops": (0, 1),
        "realtime_delay_tokens": (0,),
        "classifier.output_labels": ([],),
        "expert_count": (0,),
        "expert_used_count": (0,),
        "expert_gating_func": (0, 1),  # Softmax.
        "expert_group_count": (0, 1),
        "expert_group_used_count": (0, 1),
        "expert_weights_scale": (0, 1),
        "expert_weights_norm": (True,),
        "norm_top_k_prob": (True,),
        "ssm.v_head_reordered": (True,),
        "rope.dimension_count_swa": (window_head_size,),
        "rope.freq_base_swa": (s.rope_base,),
        "rope.scaling.alpha": (0, 1),
        "rope.scaling.attn_factor": (1,),
        "rope.scaling.mscale": (0, 1),
        "rope.scaling.mscale_all_dim": (0,),
        "rope.scaling.yarn_log_multiplier": (0,),
        "rope.scaling_beta": (0,),
    }


def check_kind_of_file(file: Container) -> None:
    """Before the model's keys are read, since such a file may lack them."""
    if (kind := file.metadata.get("general.type", "model")) != "model":
        fix = "Name the model's own file. An adapter is given with --lora-modules."
        raise file.error(f"has general.type = {kind!r:.100}, and so is not a model", fix)
    if rotation := file.under(ROTATED_WEIGHTS):
        raise file.error(
            f"has {ROTATED_WEIGHTS + next(iter(rotation))!r:.100}, so its weights expect inputs "
            "that a Hadamard transform has rotated",
            "lowbit cannot run that. Use another quantization of this model.",
        )


def check_unread(file: Container, settings: Settings) -> list[str]:
    """Refuses a key that would change the result, and returns those whose effect is unknown."""
    prefix = f"{file.architecture}."
    read = {prefix + key for key in settings.keys_read()}
    read |= vocabulary.keys_read(file) | sampling.keys_read(file)
    harmless = [*HARMLESS, *(re.escape(prefix) + each for each in HARMLESS_IN_A_MODEL)]
    if not any(".ssm_" in name for name in file.tensors):  # Granite 4 states their sizes anyway.
        harmless.append(re.escape(prefix) + r"ssm\..*")
    known = _neutral_values(settings, is_gemma=prefix.startswith("gemma"))
    neutral = {prefix + key: values for key, values in known.items()}
    idle: dict[str, tuple] = IDLE | {f"{prefix}attention.sliding_window": (0, settings.context)}
    unknown = []
    for key, value in file.metadata.items():
        is_harmless = any(re.fullmatch(pattern, key) for pattern in harmless)
        if key in read or is_harmless or value in neutral.get(key, idle.get(key, ())):
            continue
        if key in neutral:
            raise file.error(
                f"has {key} = {value!r:.100}, which changes the model's results",
                "lowbit cannot apply it to this family. Use the model's safetensors checkpoint.",
            )
        unknown.append(key)
    return unknown
