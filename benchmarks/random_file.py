"""Writes a GGUF file with a real model's shapes and random weights, for benchmarks.serving.

python -m benchmarks.random_file NAME FILE.gguf
"""

import argparse
import functools
import math
import re
from typing import NamedTuple

import gguf
import numpy as np

from tests.support.gguf_files import random_blocks, save
from vllm_plugin_lowbit.checkpoint.gguf.draft_layers import mtp_layout
from vllm_plugin_lowbit.checkpoint.gguf.families import FAMILIES
from vllm_plugin_lowbit.checkpoint.gguf.layout import Layout
from vllm_plugin_lowbit.checkpoint.gguf.model_config import model_config
from vllm_plugin_lowbit.checkpoint.gguf.placement import is_matrix
from vllm_plugin_lowbit.checkpoint.gguf.places import HEAD

QWEN_35_2B = {
    "block_count": 25,
    "nextn_predict_layers": 1,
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
LLAMA_1B = {
    "block_count": 16,
    "context_length": 8192,
    "embedding_length": 2048,
    "feed_forward_length": 8192,
    "attention.head_count": 32,
    "attention.head_count_kv": 8,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "rope.freq_base": 5e5,
    "rope.dimension_count": 64,
}
DEEPSEEK_V2_LITE = {
    "block_count": 9,  # A third of them.
    "context_length": 16384,
    "embedding_length": 2048,
    "feed_forward_length": 10944,
    "leading_dense_block_count": 1,
    "expert_count": 64,
    "expert_used_count": 6,
    "expert_shared_count": 2,
    "expert_feed_forward_length": 1408,
    "expert_weights_scale": 1.0,
    "attention.head_count": 16,
    "attention.head_count_kv": 1,
    # ik_llama.cpp takes whole queries only with 27 layers. This rank has about as many weights.
    "attention.q_lora_rank": 1280,
    "attention.kv_lora_rank": 512,
    "attention.key_length": 576,
    "attention.value_length": 512,
    "attention.key_length_mla": 192,
    "attention.value_length_mla": 128,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "rope.freq_base": 1e4,
    "rope.dimension_count": 64,
}
LFM_2_1B = {
    "block_count": 16,
    "context_length": 8192,
    "embedding_length": 2048,
    "feed_forward_length": 8192,
    "attention.head_count": 32,
    "attention.head_count_kv": [8 * (layer in (2, 5, 8, 10, 12, 14)) for layer in range(16)],
    "attention.layer_norm_rms_epsilon": 1e-5,
    "rope.freq_base": 1e6,
    "shortconv.l_cache": 3,
}
GRANITE_4_H_1B = {
    "block_count": 40,
    "context_length": 8192,
    "embedding_length": 1536,
    "feed_forward_length": 4096,
    "embedding_scale": 12.0,
    "residual_scale": 0.22,
    "logit_scale": 6.0,
    "attention.scale": 1 / 128,
    "attention.head_count": 12,
    "attention.head_count_kv": [4 * (layer % 10 == 5) for layer in range(40)],
    "attention.layer_norm_rms_epsilon": 1e-5,
    "rope.scaling.finetuned": False,
    "ssm.conv_kernel": 4,
    "ssm.state_size": 128,
    "ssm.group_count": 1,
    "ssm.time_step_rank": 48,
    "ssm.inner_size": 3072,
}


class Model(NamedTuple):
    architecture: str
    keys: dict[str, float | list[int]]
    vocabulary: int
    types: dict[
        str, str
    ]  # The first pattern in a tensor's name counts. They follow llama-quantize.


MODELS = {
    "qwen3.5-2b-q4_0": Model("qwen35", QWEN_35_2B, 248320, {"embd": "Q6_K", "": "Q4_0"}),
    "lfm2-1.2b-q4_0": Model("lfm2", LFM_2_1B, 65536, {"embd": "Q6_K", "": "Q4_0"}),
    "granite-hybrid-q4_0": Model(
        "granitehybrid", GRANITE_4_H_1B, 100352, {"embd": "Q6_K", "": "Q4_0"}
    ),
    "llama-1b-q4_0": Model("llama", LLAMA_1B, 128256, {"embd": "Q6_K", "": "Q4_0"}),
    "llama-1b-q8_0": Model("llama", LLAMA_1B, 128256, {"": "Q8_0"}),
    "llama-1b-iq2_xs": Model(
        "llama",
        LLAMA_1B,
        128256,
        {"embd": "Q5_K", "attn_v": "Q4_K", r"\.[01]\.ffn_down": "Q2_K", "": "IQ2_XS"},
    ),
    "llama-1b-iq3_s": Model(
        "llama", LLAMA_1B, 128256, {"embd": "Q6_K", "attn_v": "Q4_K", "": "IQ3_S"}
    ),
    "deepseek-v2-lite-q4_k_m": Model(
        "deepseek2",
        DEEPSEEK_V2_LITE,
        102400,
        {
            "^output": "Q6_K",
            r"\.[0378]\.ffn_down_shexp": "Q6_K",
            "ffn_down_shexp": "Q4_K",
            r"\.[0378]\.ffn_down": "Q8_0",  # These rows are no multiple of a K-quant's block.
            "ffn_down|attn_k_b": "Q5_0",
            "": "Q4_K",
        },
    ),
}


def tensors(model: Model) -> dict[str, tuple[np.ndarray, str]]:
    family = FAMILIES[model.architecture, "expert_count" in model.keys]
    keys = {**family.assumes, **model.keys, "vocabulary": model.vocabulary}
    config = model_config(family, family.settings.model_validate(keys), {})
    layout = Layout(model.architecture, family, config)
    halves = [place for place in layout.alternatives if place.half]
    blocks, random = functools.cache(random_blocks), np.random.default_rng(0)

    def matrix(name: str, *shape: int) -> tuple[np.ndarray, str]:
        kind = next(kind for pattern, kind in model.types.items() if re.search(pattern, name))
        rows = random.integers(4096, size=math.prod(shape[:-1]))
        return blocks(kind, 4096, shape[-1])[rows].reshape(*shape[:-1], -1), kind

    places, made = [*layout.places, *halves], {}
    if "nextn_predict_layers" in model.keys:
        places += mtp_layout(model.architecture, family, config).places
    for place in places:
        name, part, shape = place.stored, place.part, place.shape
        if part == "attn_kv_b" or (name == HEAD and "^output" not in model.types):
            continue
        if is_matrix(place):
            made[name] = matrix(name, *shape)
        elif part == "ffn_gate_inp":
            made[name] = random.standard_normal(shape, "f4") / 2, "F32"
        else:
            # As in a trained model, a layer must add less than it finds. Otherwise rounding
            # errors snowball, and all tokens grow alike and go to the same experts.
            value = {"output_norm": 1, "ssm_a": -0.05}.get(part, 0.05)
            values = np.full(shape, value, "f4").squeeze()
            is_column = part in ("ssm_a", "ssm_d") and model.architecture == "granitehybrid"
            made[name] = values[:, None] if is_column else values, "F32"
    return made


def vocabulary(size: int) -> dict[str, object]:
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    words = range(len(tokens), size)
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens + [f"\u2581w{word}" for word in words],
        "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256 + [1] * len(words),
    }


def write(name: str, file: str) -> None:
    model = MODELS[name]
    keys = {f"{model.architecture}.{key}": value for key, value in model.keys.items()}
    keys["general.file_type"] = int(gguf.LlamaFileType[f"MOSTLY_{name.split('-')[-1].upper()}"])
    save(file, model.architecture, keys | vocabulary(model.vocabulary), tensors(model))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", choices=MODELS)
    parser.add_argument("file")
    write(**vars(parser.parse_args()))
