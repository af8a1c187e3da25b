"""Whether the model that an unknown GGUF was made from would run, judged by the file alone."""

import re

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from vllm_plugin_lowbit.checkpoint.gguf.container import Container

# What a CPU cannot run, by the tensors and keys that give it away.
NOT_ON_A_CPU = {
    "recurrent layers of a kind that lowbit lacks": re.compile(r"\.(ssm_|time_mix|shortconv)"),
    "cross-attention": re.compile(r"\.cross_attn_"),
    "another sparse attention than DeepSeek-V3.2's": re.compile(r"\.indexer"),
    "diffusion": re.compile(r"^diffusion\."),
}
# transformers' names, where they differ from llama.cpp's by more than punctuation.
MODEL_TYPES = {"chatglm": "glm"}
NOT_IN_VLLM = ("mpt",)  # Nor can it run transformers' code for them.


def prospects(file: Container) -> str:
    names = (*file.tensors, *file.metadata)
    for feature, pattern in NOT_ON_A_CPU.items():
        if any(map(pattern.search, names)):
            return f"Its original would not run on a CPU either, since it uses {feature}."
    if file.architecture in NOT_IN_VLLM:
        return "Its original would not run either, since vLLM has no code for it."
    known = {_letters(name): name for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES}
    if original := known.get(_letters(MODEL_TYPES.get(file.architecture, file.architecture))):
        return (
            f"Its original should run, since transformers knows {original!r} and the file shows no "
            "layer that lowbit lacks. Use the model's safetensors checkpoint."
        )
    return (
        "transformers has no language model of that name, so its original runs only if vLLM has "
        "code for it. To find out, serve the model's safetensors checkpoint: its config is checked "
        "before any weights are fetched."
    )


def _letters(name: str) -> str:
    return re.sub(r"[-_]|text$", "", name)
