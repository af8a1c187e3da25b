"""Cuts latent attention's `kv_b_proj` into the keys and the values of this rank's heads."""

from typing import Any, NamedTuple

from vllm_plugin_lowbit.formats import StoredMatrix
from vllm_plugin_lowbit.formats.fields import unpacked
from vllm_plugin_lowbit.serving.loading.cuts import Cut
from vllm_plugin_lowbit.weight import QuantizedWeight

KEYS, VALUES = "keys", "values"
SMALLEST_GROUP = 16  # Of columns that share a scale, for the kernels.


class Half(NamedTuple):
    head: int
    name: str


class HeadCut(Cut[Half]):
    parts: tuple[Half, ...]
    # As llama.cpp stores it: all the keys, each head's turned, and the values.
    is_in_halves = False
    keys_are_turned = False

    def __init__(self, layer: Any, key_size: int, value_size: int) -> None:
        self.layer, self._latent = layer.prefix, layer.input_size
        self._sizes = {KEYS: key_size, VALUES: value_size}
        self._heads = layer.output_size // (key_size + value_size)
        own = layer.output_size_per_partition // (key_size + value_size)
        heads = range(layer.tp_rank * own, (layer.tp_rank + 1) * own)
        self.parts = tuple(Half(head, name) for head in heads for name in self._sizes)

    def parts_of(self, name: str) -> tuple[Half, ...]:
        return tuple(part for part in self.parts if part.name == name)

    def stored(self, parts: tuple[Half, ...]) -> StoredMatrix:
        rows, columns = self._shape_of_head(parts[0].name)
        return StoredMatrix(self.layer, self._heads * rows, columns)

    def _shape_of_head(self, name: str) -> tuple[int, int]:
        if not self.is_in_halves:
            return sum(self._sizes.values()), self._latent
        size = self._sizes[name]
        return (self._latent, size) if name == KEYS else (size, self._latent)

    def shares(
        self, parts: tuple[Half, ...], whole: QuantizedWeight
    ) -> dict[Half, QuantizedWeight]:
        rows, _ = self._shape_of_head(parts[0].name)
        heads = {each: whole.slice_rows(each.head * rows, (each.head + 1) * rows) for each in parts}
        if self.is_in_halves:
            self.keys_are_turned = True
            return heads
        # Decoding multiplies by the turned keys, which is faster if they are packed so.
        is_blocked = all(grid.rows >= SMALLEST_GROUP for grid in whole.all_grids)
        self.keys_are_turned = is_blocked and whole.permutation is None
        return {part: self._half_of(head, part.name) for part, head in heads.items()}

    def _half_of(self, head: QuantizedWeight, name: str) -> QuantizedWeight:
        if name == VALUES:
            return head.slice_rows(self._sizes[KEYS], head.out_features)
        keys = head.slice_rows(0, self._sizes[KEYS])
        return unpacked(keys).transposed() if self.keys_are_turned else keys
