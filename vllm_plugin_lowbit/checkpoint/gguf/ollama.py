"""Ollama's names for tensors. Its spellings of keys are beside llama.cpp's, in `settings.py`."""

from vllm_plugin_lowbit.checkpoint.gguf.container import Container

# It keeps the towers for images and sound, and a head for drafting, in the model's own file.
NOT_SERVED = ("v.", "a.", "mm.", "model.vision_tower.", "mtp.")
NAMES = {"ssm_dt": "ssm_dt.bias", "ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale"}
GPT_OSS_NAMES = {
    "attn_out.weight": "attn_output.weight",
    "attn_out.bias": "attn_output.bias",
    "attn_sinks": "attn_sinks.weight",
    "ffn_norm.weight": "post_attention_norm.weight",
}


def rename_tensors(file: Container) -> None:
    """Gives each the name that llama.cpp has for it."""
    if file.architecture == "gptoss" and "blk.0.ffn_gate_up_exps.weight" in file.tensors:
        raise file.error(
            "has gate and up interleaved, as Ollama's first files of gpt-oss did",
            "Their order of bits is not recorded. Pull the model again.",
        )
    for name in list(file.tensors):
        if (usual := usual_name(file.architecture, name)) not in file.tensors:
            file.tensors[usual] = file.tensors.pop(name)


def usual_name(architecture: str, name: str) -> str:
    if not name.startswith("blk."):
        return name
    names = NAMES | GPT_OSS_NAMES if architecture in ("gptoss", "gpt-oss") else NAMES
    layer, _, part = name.removeprefix("blk.").partition(".")
    return f"blk.{layer}.{names.get(part, part)}"
