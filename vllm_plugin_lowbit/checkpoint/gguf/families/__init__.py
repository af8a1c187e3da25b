"""The model families. Each module says what llama.cpp calls their tensors, and did to them."""

from vllm_plugin_lowbit.checkpoint.gguf.families import (
    bert,
    deepseek,
    gemma3,
    gemma4,
    gpt_oss,
    llama,
    phi3,
    qwen,
    qwen35,
    routed,
)

# By `general.architecture`, and whether there are experts. Most Mistrals are stored as `llama`.
FAMILIES = {
    ("llama", False): llama.LLAMA,
    ("llama", True): llama.MIXTRAL,
    ("mistral3", False): llama.MISTRAL,
    ("qwen2", False): qwen.QWEN2,
    ("qwen3", False): qwen.QWEN3,
    ("qwen3moe", True): qwen.QWEN3_MOE,
    ("qwen2vl", False): qwen.QWEN2,
    ("qwen25vl", False): qwen.QWEN2,  # Ollama's name.
    ("qwen3vl", False): qwen.QWEN3,
    ("qwen3vlmoe", True): qwen.QWEN3_MOE,
    ("qwen3next", True): qwen35.NEXT,
    ("qwen35", False): qwen35.DENSE,
    ("qwen35moe", True): qwen35.WITH_EXPERTS,
    ("gemma4", False): gemma4.FAMILY,
    ("gemma4", True): gemma4.FAMILY,
    ("gpt-oss", True): gpt_oss.FAMILY,
    ("gptoss", True): gpt_oss.FAMILY,  # Ollama's name.
    ("gemma3", False): gemma3.GEMMA_3,
    ("gemma2", False): gemma3.GEMMA_2,
    ("phi3", False): phi3.FAMILY,
    ("granite", False): llama.GRANITE,
    ("deepseek2", True): deepseek.FAMILY,
    ("glm4moe", True): routed.GLM,
    ("minimax-m2", True): routed.MINIMAX,
    ("bert", False): bert.BERT,
    ("nomic-bert", False): bert.NOMIC,
    ("gemma-embedding", False): gemma3.EMBEDDER,
}
