"""A matrix as vLLM holds it before repacking, which is how compressed-tensors stores it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_plugin_lowbit.formats.fields import WORD_BITS, unpack_fields
from vllm_plugin_lowbit.weight import Grid, QuantizedWeight

GROUPS = (128, 64, 32)
BLOCK = 128


@dataclass(frozen=True, eq=False)
class Plain:
    """It waits on the host for the rest of its layer, and can still become a weight of ours."""

    codes: Tensor  # Integers packed into words along a row, or e4m3.
    scales: Tensor
    bits: int | None = None
    group: int = BLOCK
    zeros: Tensor | None = None  # One to a byte. None if all are the midpoint.
    permutation: Tensor | None = None
    permuted_inputs: int | None = None

    @property
    def columns(self) -> int:
        return self.scales.shape[1] * self.group

    @property
    def kind(self) -> tuple:
        """Matrices of one kind can share a call."""
        order = None if self.permutation is None else self.permutation.numpy().tobytes()
        return self.bits, self.group, order

    def zero_words(self) -> Tensor:
        """They are packed along a column."""
        assert self.bits
        midpoints = torch.full_like(self.scales, 1 << self.bits - 1, dtype=torch.uint8)
        return _words((midpoints if self.zeros is None else self.zeros).T, self.bits).T

    def weight(self, rows: slice = slice(None)) -> QuantizedWeight:
        """Only integers can be read by `rows`."""
        if self.bits is None:
            return QuantizedWeight(self.codes, scales=(Grid(self.scales, BLOCK, BLOCK),))
        return QuantizedWeight(
            unpack_fields(self.codes[rows], self.bits, 1, self.columns),
            self.bits,
            scales=(Grid(self.scales[rows], 1, self.group),),
            zero=1 << self.bits - 1
            if self.zeros is None
            else Grid(self.zeros[rows], 1, self.group),
            permutation=self.permutation,
            permuted_inputs=self.permuted_inputs,
        )


def plain_integers(weight: QuantizedWeight, dtype: torch.dtype) -> Plain | None:
    """vLLM's kernels take one level of scales, in the dtype of the activations."""
    if weight.bits not in (4, 8) or weight.table or weight.minimums or len(weight.scales) != 1:
        return None
    (rows, columns), bits = weight.codes.shape, weight.bits
    edges = [
        columns,
        *(edge for grid in weight.grids for edge in (grid.columns, grid.column_start)),
    ]
    group = next((size for size in GROUPS if all(edge % size == 0 for edge in edges)), None)
    if group is None or rows % (WORD_BITS // bits):
        return None
    places = torch.arange(rows), torch.arange(0, columns, group)
    stored = weight.scales[0].at(*places).float()
    if not torch.equal(stored.to(dtype).float(), stored):
        return None
    zero = weight.zero
    zeros = zero.at(*places) if isinstance(zero, Grid) else torch.full(stored.shape, zero)
    is_symmetric = bool((zeros == 1 << bits - 1).all())
    if not is_symmetric and (bits == 8 or zeros.min() < 0 or zeros.max() > 15):
        return None
    return Plain(
        _words(weight.codes, bits),
        stored.to(dtype),
        bits,
        group,
        None if is_symmetric else zeros.byte(),
        weight.permutation,
        weight.permuted_inputs,
    )


def plain_blocks(weight: QuantizedWeight) -> Plain | None:
    """e4m3 in whole blocks."""
    grids = [(g.rows, g.columns, g.row_start, g.column_start) for g in weight.scales]
    is_whole = not any(size % BLOCK for size in weight.codes.shape)
    is_dynamic = weight.input_scale is None and weight.permutation is None
    if weight.codes.dtype != torch.float8_e4m3fn or grids != [(BLOCK, BLOCK, 0, 0)]:
        return None
    return Plain(weight.codes, weight.scales[0].values.float()) if is_whole and is_dynamic else None


def _words(fields: Tensor, bits: int) -> Tensor:
    pairs = fields if bits == 8 else fields[:, ::2] | fields[:, 1::2] << 4
    return pairs.contiguous().flatten().view(torch.int32).view(len(fields), -1)
