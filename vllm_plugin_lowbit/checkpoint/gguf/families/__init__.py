"""The model families: what the config of each needs, and what llama.cpp did to its tensors."""

from vllm_plugin_lowbit.checkpoint.gguf.families import (
    bert,
    deepseek,
    gemma3,
    gemma4,
    gpt_oss,
    hybrids,
    plain,
    qwen35,
)
from vllm_plugin_lowbit.checkpoint.gguf.places import PAIRED, Family

# By `general.architecture`. Most Mistrals are stored as `llama`.
DENSE = {
    "arcee": Family("arcee", rows=PAIRED),
    "bert": bert.BERT,
    "cohere2": Family("cohere2", plain.some_windows, plain.EVERY_FOURTH),
    "command-r": Family("cohere"),
    "ernie4_5": Family("ernie4_5"),
    "exaone4": plain.EXAONE_4,
    "falcon": plain.FALCON,
    "gemma": Family("gemma", norm_offset=1.0),
    "gemma2": gemma3.GEMMA_2,
    "gemma3": gemma3.GEMMA_3,
    "gemma4": gemma4.FAMILY,
    "gemma-embedding": gemma3.EMBEDDER,
    "glm4": plain.GLM_4,
    "gptneox": plain.NEOX,
    "granite": plain.GRANITE,
    "granitehybrid": hybrids.GRANITE,
    "hunyuan-dense": Family("hunyuan_v1_dense"),
    "jais2": Family("jais2"),
    "lfm2": hybrids.LFM_2,
    "llama": Family("llama", rows=PAIRED),
    "mistral3": plain.MISTRAL,
    "modern-bert": bert.MODERN,
    "nemotron": Family("nemotron", rotates_part=True, norm_offset=1.0),
    "nemotron_h": hybrids.NEMOTRON,
    "nomic-bert": bert.NOMIC,
    "olmo": Family("olmo", rows=PAIRED),
    "olmo2": plain.OLMO_2,
    "phi2": Family("phi", rotates_part=True),
    "phi3": plain.PHI_3,
    "qwen2": Family("qwen2"),
    "qwen2vl": Family("qwen2"),
    "qwen25vl": Family("qwen2", named_as="qwen2vl"),  # Ollama's name.
    "qwen3": Family("qwen3"),
    "qwen3vl": Family("qwen3"),
    "qwen35": qwen35.DENSE,
    "seed_oss": Family("seed_oss"),
    "smollm3": Family("smollm3", rows=PAIRED),
    "stablelm": plain.STABLE_LM,
    "starcoder": plain.STARCODER,
    "starcoder2": Family("starcoder2", plain.one_window),
}
WITH_EXPERTS = {
    "deepseek2": deepseek.FAMILY,
    "deepseek32": deepseek.V3_2,
    "dots1": plain.DOTS,
    "ernie4_5-moe": plain.ERNIE_MOE,
    "exaone-moe": plain.EXAONE_MOE,
    "gemma4": gemma4.FAMILY,
    "glm-dsa": deepseek.GLM_5,
    "glm4moe": plain.GLM_4_MOE,
    "gpt-oss": gpt_oss.FAMILY,
    "gptoss": gpt_oss.FAMILY,  # Ollama's name.
    "granitehybrid": hybrids.GRANITE_WITH_EXPERTS,
    "granitemoe": plain.GRANITE_MOE,
    "hunyuan-moe": Family("hunyuan_v1_moe"),
    "lfm2moe": hybrids.LFM_2_MOE,
    "llama": plain.MIXTRAL,
    "llama4": plain.LLAMA_4,
    "mellum": plain.MELLUM,
    "minimax-m2": plain.MINIMAX,
    "nemotron_h_moe": hybrids.NEMOTRON,
    "olmoe": Family("olmoe", assumes=plain.UNNORMALIZED),
    "qwen2moe": Family("qwen2_moe", assumes=plain.UNNORMALIZED),
    "qwen3moe": Family("qwen3_moe"),
    "qwen3vlmoe": Family("qwen3_moe"),
    "qwen3next": qwen35.NEXT,
    "qwen35moe": qwen35.WITH_EXPERTS,
}
FAMILIES = {
    (architecture, has_experts): family
    for has_experts, families in ((False, DENSE), (True, WITH_EXPERTS))
    for architecture, family in families.items()
}
