"""Integer codes in tensor-core order, [panel][word][row in the panel], with torch alone.

A word's even columns are in its low half and its odd ones in its high half, as in
csrc/cuda/int4.h, for fields of 1, 2, 4 or 8 bits.
"""

import torch

from vllm_plugin_lowbit.kernels.gpu.layout import PANEL_ROWS

# The widths of the low and the high plane. 7 bits would need three.
PLANES = {2: (2, 0), 3: (2, 1), 4: (4, 0), 5: (4, 1), 6: (4, 2), 7: (8, 0), 8: (8, 0)}


def _shifts(bits: int) -> list[int]:
    return [column // 2 * bits + column % 2 * 16 for column in range(32 // bits)]


def write_plane(words: torch.Tensor, codes: torch.Tensor, sources: torch.Tensor, bits: int) -> None:
    """Fills `words` from the low `bits` of the columns of `codes` that `sources` names."""
    placed = codes.new_zeros(len(words) * PANEL_ROWS, len(sources))
    masks = (sources >= 0).byte() * ((1 << bits) - 1)
    placed[: len(codes)] = codes.index_select(1, sources.clamp(min=0)) & masks
    fields = placed.view(len(words), PANEL_ROWS, -1, 32 // bits).transpose(1, 2)
    words.zero_()
    for column, shift in enumerate(_shifts(bits)):
        words |= fields[..., column].int() << shift


def read_plane(words: torch.Tensor, bits: int) -> torch.Tensor:
    """The [rows, columns] codes of whole panels."""
    fields = torch.stack([words >> shift for shift in _shifts(bits)], dim=-1) & ((1 << bits) - 1)
    return fields.transpose(1, 2).reshape(len(words) * PANEL_ROWS, -1)
