"""A GGUF matrix as named tensors, so that it is loaded like any other format's."""

from dataclasses import replace
from typing import ClassVar

import torch

from vllm_plugin_lowbit.formats.base import Floats, Format, Scheme
from vllm_plugin_lowbit.formats.gguf.blocks import read_blocks
from vllm_plugin_lowbit.formats.rounding import round_to_nearest
from vllm_plugin_lowbit.formats.stored import StoredMatrix
from vllm_plugin_lowbit.weight import Grid, QuantizedWeight

BLOCKS, TYPE = "ggml_blocks", "ggml_type"
COLUMNS = "ggml_columns"  # The input of each column, where llama.cpp has reordered them.
FACTOR = "ggml_factor"  # Of the whole matrix, which NVFP4 has.
# Where these are there, the usual two hold only the values of latent attention's `kv_b_proj`. These
# hold its keys, which are quantized the other way round: [heads, latent size, bytes of a key].
KEY_BLOCKS, KEY_TYPE = "ggml_key_blocks", "ggml_key_type"
TURNED_KEYS = {KEY_BLOCKS: BLOCKS, KEY_TYPE: TYPE}


class Blocks(Scheme):
    required: tuple[str, ...] = (BLOCKS, TYPE)
    optional = (COLUMNS, FACTOR)

    def read(self, matrix: StoredMatrix) -> QuantizedWeight:
        blocks, kind = matrix.tensors[BLOCKS], int(matrix.tensors[TYPE])
        weight = read_blocks(blocks, kind, unpack=not matrix.will_be_cut)
        if weight.codes.shape != (matrix.rows, matrix.columns):
            found, needed = list(weight.codes.shape), [matrix.rows, matrix.columns]
            raise matrix.error(
                "weight", f"has shape {found}, but the model's config needs {needed}"
            )
        for grid in weight.grids:
            if grid.values.is_floating_point():
                matrix.finite("weight", grid.values)
        if (factor := matrix.tensors.get(FACTOR)) is not None:
            whole = Grid(factor.view(1, 1), matrix.rows, matrix.columns)
            weight = replace(weight, scales=(*weight.scales, whole))
        columns = matrix.tensors.get(COLUMNS)
        return weight if columns is None else replace(weight, permutation=columns)

    def dummy(self, rows: int, columns: int) -> QuantizedWeight:
        return round_to_nearest(Floats().dummy(rows, columns).codes, "int4")


class Halves(Blocks):
    """No packed form holds both, so this gives floats. A CPU's engine takes each half packed."""

    required = (KEY_BLOCKS, KEY_TYPE, BLOCKS, TYPE)

    def read(self, matrix: StoredMatrix) -> QuantizedWeight:
        tensors, heads = matrix.tensors, len(matrix.tensors[KEY_BLOCKS])
        keys, values = (
            read_blocks(tensors[blocks].flatten(0, -2), int(tensors[kind]))
            .dequantize()
            .unflatten(0, (heads, -1))
            for blocks, kind in ((KEY_BLOCKS, KEY_TYPE), (BLOCKS, TYPE))
        )
        joined = torch.cat([keys.mT, values], dim=1).flatten(0, 1)
        return Floats().read(replace(matrix, tensors={"weight": joined}))


class Gguf(Format):
    quant_method = "gguf"
    suffixes: ClassVar = {BLOCKS: 0} | dict.fromkeys((TYPE, COLUMNS, FACTOR, *TURNED_KEYS))
    packs_embeddings: ClassVar = True
    keeps_fp32: ClassVar = True

    def scheme_for(self, layer: str) -> Scheme:
        return Blocks()

    def scheme_of(self, matrix: StoredMatrix) -> Scheme:
        return Halves() if matrix.tensors.keys() & TURNED_KEYS else super().scheme_of(matrix)

    def lists_as_skipped(self, layer: str) -> bool:
        return False
