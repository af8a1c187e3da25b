"""An `mmproj` file: its keys, and its tensors under transformers' names."""

import re
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from pydantic import AliasChoices, Field
from transformers import PreTrainedTokenizerFast, ProcessorMixin

from vllm_plugin_lowbit.checkpoint.gguf.container import Container, Keys
from vllm_plugin_lowbit.checkpoint.gguf.places import Config
from vllm_plugin_lowbit.checkpoint.gguf.settings import Positive, Size
from vllm_plugin_lowbit.formats.base import Tensors
from vllm_plugin_lowbit.formats.gguf.blocks import FLOAT_TYPES
from vllm_plugin_lowbit.formats.gguf.format import BLOCKS, TYPE

SOUND = ("a.", "mm.a.")  # Gemma 4's file holds that tower too.
SWAPPED = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
IN_A_BLOCK = re.compile(r"v\.blk\.(?P<number>\d{1,4})\.(?P<part>\w+)\.(?P<ending>\w+)")


class TowerKeys(Keys):
    """Each alias follows `clip.`."""

    kind: str = Field(validation_alias=AliasChoices("vision.projector_type", "projector_type"))
    outputs: Size = Field(alias="vision.projection_dim")
    hidden: Size = Field(alias="vision.embedding_length")
    inner: int = Field(ge=0, alias="vision.feed_forward_length")  # 0 in Qwen2-VL's first files.
    blocks: Size = Field(alias="vision.block_count")
    heads: Size = Field(alias="vision.attention.head_count")
    epsilon: Positive = Field(1e-6, alias="vision.attention.layer_norm_epsilon")
    image_size: Size = Field(alias="vision.image_size")
    patch_size: Size = Field(alias="vision.patch_size")
    mean: list[float] = Field(alias="vision.image_mean")
    deviation: list[float] = Field(alias="vision.image_std")
    window: Size = Field(112, alias="vision.window_size")  # In pixels.
    window_period: Size | None = Field(None, alias="vision.n_wa_pattern")
    merged: Size | None = Field(  # So many patches along each side make one token.
        None,
        validation_alias=AliasChoices("vision.spatial_merge_size", "vision.projector.scale_factor"),
    )


class Plain(NamedTuple):
    """A tensor outside the blocks that is held as floats."""

    name: str
    restore: Callable[[torch.Tensor], torch.Tensor] = torch.clone


class Tower:
    """A subclass for each family says what is where."""

    kind: ClassVar[str]
    block_prefix: ClassVar[str]
    in_blocks: ClassVar[Mapping[str, str]]  # These names, and the next, lack their endings.
    matrices: ClassVar[Mapping[str, str]] = {}  # The linear layers outside the blocks.
    plain: ClassVar[Mapping[str, Plain]]
    markers: ClassVar[Mapping[str, str]]  # The tokenizer's names for tokens around an image.

    def __init__(self, file: Container, keys: TowerKeys, text_file: Container) -> None:
        """`text_file` is the language model's, from which a family may need keys."""
        self.file, self.keys = file, keys
        self.stored = {n: t for n, t in self.file.tensors.items() if not n.startswith(SOUND)}
        self.undo_conversion()
        self._names = {stored: self.name_of(stored) for stored in self.stored}

    def undo_conversion(self) -> None:
        """Edits `stored`, where names alone do not suffice."""

    def undo_swap_of_up_and_down(self) -> None:
        """Some families' first files, which are still the most common, have their names swapped."""
        down = self.stored.get("v.blk.0.ffn_down.weight")
        if down and down.shape[0] != self.keys.hidden:
            self.stored = {
                ".".join(SWAPPED.get(part, part) for part in name.split(".")): tensor
                for name, tensor in self.stored.items()
            }

    def config(self, text: Config, ids: Mapping[str, int]) -> Config:
        """Of the whole model, given the language model's and the id of each marker."""
        raise NotImplementedError

    def processor(self, tokenizer: PreTrainedTokenizerFast) -> ProcessorMixin:
        raise NotImplementedError

    def markers_in(self, vocabulary: set[str]) -> dict[str, str]:
        return dict(self.markers)

    def colours(self) -> dict[str, Any]:
        return {"image_mean": self.keys.mean, "image_std": self.keys.deviation}

    def name_in_block(self, layer: str, ending: str) -> str:
        return f"{layer}.{ending}"

    def name_of(self, stored: str) -> str:
        stem, _, ending = stored.rpartition(".")
        if stored in self.plain:
            return self.plain[stored].name
        if stem in self.matrices:
            return f"{self.matrices[stem]}.{ending}"
        found = IN_A_BLOCK.fullmatch(stored)
        if found and found["part"] in self.in_blocks and int(found["number"]) < self.keys.blocks:
            layer = f"{self.block_prefix}{found['number']}.{self.in_blocks[found['part']]}"
            return self.name_in_block(layer, ending)
        fix = "It is a variant of its family that lowbit does not support."
        raise self.file.error(f"has {stored!r:.100}, which would be left unused", fix)

    def tensors(self) -> Tensors:
        for stored_name, name in self._names.items():
            stored = self.stored[stored_name]
            if plain := self.plain.get(stored_name):
                yield name, plain.restore(stored.dequantize())
            elif len(stored.shape) != 2:
                values = stored.dequantize()
                yield name, values.squeeze() if name.endswith(("_min", "_max")) else values
            elif dtype := FLOAT_TYPES.get(stored.ggml_type.name):
                yield name, stored.data.view(dtype)
            else:
                layer = name.removesuffix(".weight")
                yield f"{layer}.{TYPE}", torch.tensor([stored.ggml_type.value], device="cpu")
                yield f"{layer}.{BLOCKS}", stored.data


def with_bias(stored: str, name: str) -> dict[str, Plain]:
    return {f"{stored}.{ending}": Plain(f"{name}.{ending}") for ending in ("weight", "bias")}
