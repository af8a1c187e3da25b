"""An adapter as what it adds to each matrix."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import torch

from vllm_plugin_lowbit.checkpoint.adapters.peft_files import AdapterConfig

PREFIX = "base_model.model."
EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


class Factors(NamedTuple):
    """`up @ down` is added to the matrix. For an embedding too, `up` has a row for each of its."""

    down: torch.Tensor
    up: torch.Tensor


def plain_name(layer: str) -> str:
    """The same with or without PEFT's wrapper, a tower beside the text, or Mixtral's old name."""
    name = layer.removeprefix(PREFIX).replace(".block_sparse_moe.", ".mlp.")
    name = re.sub(rf".*language_model\.(?={HEAD}(\.|$))", "", name)
    return re.sub(r"^(model\.)?language_model\.(model\.)?", "model.", name)


def as_peft(factors: Mapping[str, Factors]) -> tuple[AdapterConfig, dict[str, torch.Tensor]]:
    """Zeros fill every layer up to the same rank."""
    rank = max(len(each.down) for each in factors.values())
    tensors: dict[str, torch.Tensor] = {}
    for layer, (down, up) in factors.items():
        down = torch.nn.functional.pad(down, (0, 0, 0, rank - len(down)))
        up = torch.nn.functional.pad(up, (0, rank - up.shape[1]))
        own = {"lora_A.weight": down, "lora_B.weight": up}
        if plain_name(layer) == EMBEDDING:
            own = {"lora_embedding_A": up.T, "lora_embedding_B": down.T}
        tensors |= {f"{PREFIX}{layer}.{key}": each.contiguous() for key, each in own.items()}
    return AdapterConfig(r=rank, lora_alpha=float(rank)), tensors
