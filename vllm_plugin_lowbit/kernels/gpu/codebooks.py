"""The codebooks that layouts name by number. All the weights of a type share one on each GPU."""

import torch

from vllm_plugin_lowbit.kernels.gpu.layout import Layout
from vllm_plugin_lowbit.weight import Codebook

_entries: dict[tuple[int, torch.device], torch.Tensor] = {}


def add(book: Codebook, device: torch.device) -> None:
    """An entry is a word, with a nibble for each code. Any bits are an index."""
    if (book.number, device) not in _entries:
        words = torch.zeros(1 << book.index_bits, dtype=torch.int32)
        words[: len(book.entries)] = (book.entries << 4 * torch.arange(book.width)).sum(1).int()
        _entries[book.number, device] = words.to(device)


def entries_for(data: torch.Tensor, layout: Layout) -> torch.Tensor | None:
    if layout.codebook and (layout.codebook, data.device) not in _entries:
        raise RuntimeError(
            "This weight's codebook is not on its GPU. Pack it again for that device."
        )
    return _entries.get((layout.codebook, data.device))
