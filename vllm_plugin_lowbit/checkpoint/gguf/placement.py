"""Gives each of a file's tensors its place in the model, and refuses one that has none."""

from collections.abc import Mapping

import gguf
import torch

from vllm_plugin_lowbit.checkpoint.gguf.container import Container, StoredTensor
from vllm_plugin_lowbit.checkpoint.gguf.fused import FUSED, split_fused
from vllm_plugin_lowbit.checkpoint.gguf.places import Family, Place
from vllm_plugin_lowbit.checkpoint.gguf.rope import FACTOR_TENSORS
from vllm_plugin_lowbit.checkpoint.gguf.settings import Settings

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
# Ollama keeps the towers for images and sound, and a head for drafting, in the same file.
NOT_SERVED = ("v.", "a.", "mm.", "model.vision_tower.", "mtp.")
OLLAMAS_NAMES = {"ssm_dt": "ssm_dt.bias", "ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale"}


class Placement:
    """It edits the file's list: fused tensors are split, and a bias left out becomes zeros."""

    def __init__(self, file: Container, family: Family, settings: Settings) -> None:
        self._file, self._settings = file, settings
        self.places: dict[str, Place] = {}  # With transformers' whole names, in the model's order.
        self.switches: dict[str, bool] = {}  # The config's keys for biases.
        self._skipped = set(FACTOR_TENSORS)
        self._biased, self._only_zero = self._choose_biases(family)

        table = (settings.vocabulary, settings.hidden)
        self._add(EMBEDDING, Place("model.embed_tokens.weight", lambda _: table))
        self._add_all("", "model.", family.outside_layers(settings))
        for layer in range(settings.layers):
            parts = family.layer(settings, layer) if callable(family.layer) else family.layer
            self._add_all(f"blk.{layer}.", f"model.layers.{layer}.", parts)
        self._add("output_norm.weight", Place("model.norm.weight", lambda _: table[1:]))
        if HEAD in file.tensors:
            self._add(HEAD, Place("lm_head.weight", lambda _: table))
        self._check_all_placed()

    def _choose_biases(self, family: Family) -> tuple[set[str], set[str]]:
        """The parts that get one in every layer, and those of them where it must be zero."""
        stored = {
            part
            for name in self._file.tensors
            if name.startswith("blk.") and name.endswith(".bias")
            for part in FUSED.get(name.split(".")[-2], name.split(".")[-2:-1])
        }
        chosen = [each for each in family.biases if not each.switch or stored & set(each.parts)]
        self.switches = {each.switch: each in chosen for each in family.biases if each.switch}
        return (
            {part for each in chosen for part in each.parts},
            {part for each in chosen for part in each.only_zero},
        )

    def _add_all(self, stored_prefix: str, prefix: str, parts: Mapping[str, Place]) -> None:
        tensors = self._file.tensors
        for theirs, usual in OLLAMAS_NAMES.items():
            if stored_prefix + theirs in tensors and stored_prefix + usual not in tensors:
                tensors[stored_prefix + usual] = tensors.pop(stored_prefix + theirs)
        shapes = {part: place.shape(self._settings) for part, place in parts.items()}
        split_fused(tensors, stored_prefix, shapes)
        for part, place in parts.items():
            stored_name, name = stored_prefix + part, prefix + place.name
            if not place.is_needed:
                self._skipped |= {stored_name + place.endings[0], f"{stored_name}.bias"}
                continue
            self._add(stored_name + place.endings[0], place._replace(name=name + place.endings[1]))
            if part not in self._biased:
                continue
            bias = tensors.setdefault(f"{stored_name}.bias", _zeros(shapes[part][:-1]))
            if part not in self._only_zero or not bias.data.any():
                self._add(f"{stored_name}.bias", place._replace(name=f"{name}.bias"), dimensions=-1)

    def _add(self, stored_name: str, place: Place, dimensions: int | None = None) -> None:
        if stored_name not in self._file.tensors:
            raise self._file.error(f"has no {stored_name}")
        found = self._file.tensors[stored_name].shape
        shape = place.shape(self._settings)[:dimensions]
        if found not in (shape, (1, *shape) if place.restore else shape):
            raise self._file.error(
                f"has {stored_name} as {list(found)}, but its metadata needs {list(shape)}"
            )
        self.places[stored_name] = place

    def _check_all_placed(self) -> None:
        drafting = range(self._settings.layers, self._settings.blocks)
        unneeded = (*NOT_SERVED, *(f"blk.{block}." for block in drafting))
        others = self._file.tensors.keys() - self.places.keys() - self._skipped
        if unused := sorted(name for name in others if not name.startswith(unneeded)):
            fix = "It is a variant of its family that lowbit does not support."
            raise self._file.error(f"has {unused[0]!r:.100}, which would be left unused", fix)


def _zeros(shape: tuple[int, ...]) -> StoredTensor:
    data = torch.zeros(shape, dtype=torch.float32, device="cpu").view(torch.uint8)
    return StoredTensor(gguf.GGMLQuantizationType.F32, shape, data)
