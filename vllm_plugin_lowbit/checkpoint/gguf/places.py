"""What a family says about its files, and where one of their tensors belongs in the model."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from vllm_plugin_lowbit.checkpoint.gguf.settings import Settings

Config = dict[str, Any]
Shapes = dict[str, tuple[int, ...]]
# From transformers' config and a number of rows or columns: where the file has each of them.
Order = Callable[[Any, int], torch.Tensor]
EMBEDDING, HEAD = "token_embd.weight", "output.weight"


class Family(NamedTuple):
    """A part is llama.cpp's name for a tensor, less its layer and its ending, such as `attn_q`."""

    model_type: str  # transformers' name for it.
    # What `model_config.py` cannot fill in. It gets the settings, and what all configs have.
    config: Callable[[Any, Config], Config] = lambda settings, common: {}
    assumes: Mapping[str, object] = {}  # What llama.cpp takes for keys that a file leaves out.
    settings: type[Settings] = Settings
    rotates_part: bool = False  # RoPE may leave the end of a head as it is.

    # Names.
    named_as: str | None = None  # Another architecture, where `gguf` does not know this one.
    renames: Mapping[str, str] = {}  # From the names of transformers' modules to its checkpoints'.
    # By the end of a layer's name, where `gguf` does not know. Several parts share its rows evenly.
    parts: Mapping[str, tuple[str, ...]] = {}
    shapes: Callable[[Config], Shapes] | None = None  # Where transformers builds it otherwise.
    spare: Callable[[Any], Iterable[str]] = lambda settings: ()  # Prefixes that may stay unread.

    # What the converter has changed, by part.
    rows: Mapping[str, Order] = {}
    columns: Mapping[str, Order] = {}
    taken_from: Mapping[str, tuple[str, Order]] = {}  # A part that may hold its rows among others.
    norm_offset: float = 0.0  # What was added to every norm's weight.

    is_encoder: bool = False  # It has no causal mask, and so writes no text.
    projections: tuple[str, ...] = ()  # The matrices that follow its pooling.


class Place(NamedTuple):
    stored: str  # The file's name for the tensor.
    name: str  # transformers', with {} for the number of an expert.
    shape: tuple[int, ...]
    # These wait until the shape is checked, since a damaged file may state any size.
    rows: Callable[[], torch.Tensor] | None = None
    columns: Callable[[], torch.Tensor] | None = None
    # For a half of `kv_b_proj`, with a first dimension of heads: its suffixes for blocks and type.
    half: tuple[str, str] | None = None
    piece: tuple[int, int] = (0, 1)  # Which of how many tensors, whose rows are put together.

    @property
    def part(self) -> str:
        return part_of(self.stored)


def part_of(stored_name: str) -> str:
    own = stored_name.split(".", 2)[-1] if stored_name.startswith("blk.") else stored_name
    return own.removesuffix(".weight").removesuffix(".bias")


def _in_pairs(config: Any, rows: int) -> torch.Tensor:
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return torch.arange(rows, device="cpu").view(-1, size // 2, 2).mT.flatten()


# For a RoPE that turns neighbours, where transformers' turns the two halves of a head.
PAIRED = {"attn_q": _in_pairs, "attn_k": _in_pairs}
NUMBERED = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}  # Mixtral's names.
