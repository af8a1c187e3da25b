"""How far a matrix's stored values may be from those that were rounded to them."""

from typing import NamedTuple

import torch

from vllm_plugin_lowbit.weight import QuantizedWeight

TABLE_BITS = 3.5  # Its 16 values lie unevenly, so the widest gaps are wider than those of 4 bits.


class Precision(NamedTuple):
    """The error is at most `share` of the largest magnitude in a block of this size."""

    share: float = torch.finfo(torch.bfloat16).eps / 2  # Any matrix may have been cast to it.
    columns: int = 1
    spans_rows: bool = False

    def allowed_errors(self, rows: torch.Tensor) -> torch.Tensor:
        """For each row, the root mean square of half a step."""
        padded = torch.nn.functional.pad(rows.abs(), (0, -rows.shape[1] % self.columns))
        peaks = padded.unflatten(1, (-1, self.columns)).amax(2)
        if self.spans_rows:
            peaks = peaks.amax(0).expand_as(peaks)
        sizes = peaks.square().mean(1).sqrt()
        # In a row near zero, the scales themselves are coarse.
        return self.share * sizes.clamp(min=sizes.median() / 8)

    def are_same(self, original: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        """For each row, whether it may have been rounded from that of `original`."""
        return (original.float() - rows).square().mean(1).sqrt() <= self.allowed_errors(rows)


def precision_of(weight: QuantizedWeight) -> Precision:
    cast = Precision().share
    if weight.bits is None:
        return Precision(cast + torch.finfo(weight.codes.dtype).eps / 2)
    grid = weight.scales[0]
    if weight.codebook:
        return Precision(2**-2, 32)
    bits = TABLE_BITS if weight.table else weight.bits
    return Precision(cast + 2.0**-bits, min(grid.columns, weight.in_features), grid.rows > 1)
