"""Reads a packed weight back on the host, with no kernel of ours, for the self-check to trust."""

import torch

from vllm_plugin_lowbit.kernels.gpu import codebooks
from vllm_plugin_lowbit.kernels.gpu.layout import (
    INNER_ODD,
    INNER_PAIR,
    PANEL_ROWS,
    Layout,
    read_plane,
    sections_of,
    view,
)
from vllm_plugin_lowbit.weight import SIGN


def read_panel(data: torch.Tensor, layout: Layout, panel: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Which of the weight's rows a panel holds, and their [rows, inputs] values in float64."""
    rows = torch.arange(PANEL_ROWS) + panel * PANEL_ROWS
    sections = sections_of(layout)

    def fetch(name: str, start: int = 0, count: int | None = None) -> torch.Tensor:
        section = view(data, layout, name)
        return section.narrow(sections[name].row_axis or 0, start, count or len(section)).cpu()

    def grid(name: str, block_rows: int = 1) -> torch.Tensor:
        values = fetch(name, panel * PANEL_ROWS // block_rows, max(1, PANEL_ROWS // block_rows))
        return values.double().T.repeat_interleave(layout.columns // len(values), dim=1)

    if layout.code_type:
        values = fetch("codes", panel * PANEL_ROWS, PANEL_ROWS).double()
    else:
        if (entries := codebooks.entries_for(data, layout)) is not None:
            stored = fetch("codes", panel * PANEL_ROWS, PANEL_ROWS)
            codes, shift = _vectors(stored, entries.cpu(), layout), SIGN.bit_length() - 1
        else:
            codes, shift = read_plane(fetch("codes", panel, 1), layout.low_bits), layout.low_bits
        if layout.high_bits:
            codes |= read_plane(fetch("high_codes", panel, 1), layout.high_bits) << shift
        values = (fetch("table")[codes] if layout.table_type else codes).double()
        values -= grid("zeros") if layout.has_zeros else layout.zero
    if layout.scale_type == INNER_ODD:
        pairs = grid("scales", 2)
        scales = torch.stack([pairs % 16, pairs // 16], 1).flatten(0, 1) * 2 + 1
    else:
        scales = grid("scales", layout.block_rows) if layout.scale_type else torch.ones(())
    minimums = grid("minimums") if layout.minimum_type else torch.zeros(())
    if layout.scale_type == INNER_PAIR:
        scales, minimums = scales % 16, scales // 16
    if "outer_scales" in sections:
        scales *= grid("outer_scales")
    if "outer_minimums" in sections:
        minimums *= grid("outer_minimums")
    if layout.has_row_scales:
        values *= fetch("row_scales", panel * PANEL_ROWS, PANEL_ROWS)[:, None]
    values = values * scales + minimums

    if layout.has_column_map:
        inputs = fetch("column_map").long()
        spread = values.new_zeros(PANEL_ROWS, layout.inputs)
        values = spread.index_copy_(1, inputs[inputs >= 0], values[:, inputs >= 0])
    rows -= layout.first_row
    is_real = (rows >= 0) & (rows < layout.rows)
    return rows[is_real], values[is_real, : layout.inputs]


def _vectors(stored: torch.Tensor, entries: torch.Tensor, layout: Layout) -> torch.Tensor:
    bits = (stored[..., None] >> torch.arange(8) & 1).view(len(stored), -1, layout.index_bits)
    words = entries[(bits << torch.arange(layout.index_bits)).sum(2)]
    return (words[..., None] >> 4 * torch.arange(layout.run_columns) & 15).flatten(1)
