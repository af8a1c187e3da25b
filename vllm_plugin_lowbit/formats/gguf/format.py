"""A GGUF matrix as named tensors, so that it is loaded like any other format's."""

from dataclasses import replace
from typing import ClassVar

from vllm_plugin_lowbit.formats.base import Floats, Format, Scheme
from vllm_plugin_lowbit.formats.gguf.blocks import read_blocks
from vllm_plugin_lowbit.formats.rounding import round_to_nearest
from vllm_plugin_lowbit.formats.stored import StoredMatrix
from vllm_plugin_lowbit.weight import QuantizedWeight

BLOCKS, TYPE = "ggml_blocks", "ggml_type"
COLUMNS = "ggml_columns"  # The input of each column, where llama.cpp has reordered them.


class Blocks(Scheme):
    required = (BLOCKS, TYPE)
    optional = (COLUMNS,)

    def read(self, matrix: StoredMatrix) -> QuantizedWeight:
        weight = read_blocks(matrix.tensors[BLOCKS], int(matrix.tensors[TYPE]))
        if weight.codes.shape != (matrix.rows, matrix.columns):
            found, needed = list(weight.codes.shape), [matrix.rows, matrix.columns]
            raise matrix.error(
                "weight", f"has shape {found}, but the model's config needs {needed}"
            )
        for grid in weight.grids:
            if grid.values.is_floating_point():
                matrix.finite("weight", grid.values)
        return replace(weight, permutation=matrix.tensors.get(COLUMNS))

    def dummy(self, rows: int, columns: int) -> QuantizedWeight:
        return round_to_nearest(Floats().dummy(rows, columns).codes, "int4")


class Gguf(Format):
    quant_method = "gguf"
    suffixes: ClassVar = {BLOCKS: 0, TYPE: None, COLUMNS: None}
    packs_embeddings: ClassVar = True
    keeps_fp32: ClassVar = True

    def scheme_for(self, layer: str) -> Scheme:
        return Blocks()

    def lists_as_skipped(self, layer: str) -> bool:
        return False
