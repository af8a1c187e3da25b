"""Writes a Q4_0 GGUF file of Qwen3.5-2B's shapes with random weights, for benchmarks.serving.

python -m benchmarks.qwen35_file FILE.gguf
"""

import sys

import numpy as np

from tests.support.gguf_files import random_blocks, save
from vllm_plugin_lowbit.checkpoint.gguf.families import qwen35
from vllm_plugin_lowbit.checkpoint.gguf.settings import Settings

VOCABULARY = 248320
KEYS = {
    "block_count": 24,
    "context_length": 8192,
    "embedding_length": 2048,
    "feed_forward_length": 6144,
    "full_attention_interval": 4,
    "attention.head_count": 8,
    "attention.head_count_kv": 2,
    "attention.key_length": 256,
    "attention.value_length": 256,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "rope.freq_base": 1e7,
    "rope.dimension_count": 64,
    "rope.dimension_sections": [11, 11, 10, 0],
    "ssm.conv_kernel": 4,
    "ssm.state_size": 128,
    "ssm.group_count": 16,
    "ssm.time_step_rank": 16,
    "ssm.inner_size": 2048,
}


def tensors() -> dict[str, tuple[np.ndarray, str]]:
    """The tied embedding is Q6_K, as llama-quantize leaves it."""
    settings = Settings.model_validate(KEYS)
    embedding = random_blocks("Q6_K", VOCABULARY, settings.hidden)
    # As in a trained model, a layer must add less than it finds, or rounding errors snowball.
    embedding.reshape(-1, 210)[:, 208:].view(np.float16)[:] *= 200
    made = {
        "token_embd.weight": (embedding, "Q6_K"),
        "output_norm.weight": (np.ones(settings.hidden, "f4"), "F32"),
    }
    for layer in range(settings.layers):
        for part, place in qwen35.layer_places(settings, layer).items():
            name, shape = f"blk.{layer}.{part}{place.endings[0]}", place.shape(settings)
            if len(shape) == 1 or place.restore:
                made[name] = np.full(shape, -0.05 if part == "ssm_a" else 0.5, "f4"), "F32"
            else:
                made[name] = random_blocks("Q4_0", *shape, seed=len(made)), "Q4_0"
    return made


def vocabulary() -> dict[str, object]:
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    words = range(len(tokens), VOCABULARY)
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens + [f"\u2581w{word}" for word in words],
        "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256 + [1] * len(words),
    }


if __name__ == "__main__":
    keys = {f"qwen35.{key}": value for key, value in KEYS.items()}
    save(sys.argv[1], "qwen35", keys | vocabulary(), tensors())
