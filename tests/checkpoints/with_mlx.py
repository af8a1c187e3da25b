"""Writes the MLX checkpoints here with mlx-lm 0.32 and mlx[cpu].

    python -m tests.checkpoints.with_mlx

A reference is what MLX computes from the saved files, in fp32.
"""

import itertools
import json
from pathlib import Path

import mlx.core as mx
import torch
from mlx_lm import utils

from tests.checkpoints.sources import SOURCE, TOKENS, new_model, save_logits
from tests.support.models import DEEPSEEK
from tests.support.references import CHECKPOINTS

EVERY_KIND = itertools.cycle(
    [{"bits": bits, "group_size": 32} for bits in (2, 3, 5, 6, 8)]
    + [{"mode": "mxfp4", "bits": 4, "group_size": 32}, True, False]
    + [{"mode": "nvfp4", "bits": 4, "group_size": 16}]
    + [{"mode": "mxfp8", "bits": 8, "group_size": 32}]
)
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
LINEAR_ATTENTION = {
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "shared_expert_intermediate_size": 64,
}
LATENT_ATTENTION = {
    "num_key_value_heads": 2,
    "q_lora_rank": 64,
    "qk_nope_head_dim": 64,
    "n_routed_experts": 4,
    "moe_intermediate_size": 64,
    "intermediate_size": 64,
}
# The family, its settings, and each layer's scheme where the family's own recipe is not used.
MODELS = {
    "mlx-mixed": (
        "llama",
        {"intermediate_size": 128, "tie_word_embeddings": True},
        lambda *_: next(EVERY_KIND),
    ),
    "mlx-qwen3-next": ("qwen3_next", EXPERTS | LINEAR_ATTENTION, None),
    "mlx-deepseek": ("deepseek_v3", DEEPSEEK | LATENT_ATTENTION, None),
}


def write(name, family, settings, predicate):
    new_model(family, torch.bfloat16, **settings)
    file, folder = Path(SOURCE.name, "config.json"), CHECKPOINTS / name
    config = json.loads(file.read_text())
    older_keys = dict(config["rope_parameters"])  # mlx-lm needs them.
    del older_keys["rope_type"]
    older_keys["full_attention_interval"] = settings.get("full_attention_interval", 1)
    file.write_text(json.dumps(config | older_keys))
    model, config = utils.load_model(file.parent)
    model, config = utils.quantize_model(model, config, 64, 4, quant_predicate=predicate)
    utils.save_model(folder, model)
    utils.save_config(config, folder / "config.json")
    (folder / "model.safetensors.index.json").unlink()
    model, _ = utils.load_model(folder)
    model.set_dtype(mx.float32)
    save_logits(name, torch.tensor(model(mx.array([TOKENS.tolist()]))[0].tolist()))


if __name__ == "__main__":
    for name, arguments in MODELS.items():
        write(name, *arguments)
