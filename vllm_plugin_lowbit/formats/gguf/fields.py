"""Taking the fields of ggml's blocks apart. Each comes as [rows, blocks, bytes]."""

import torch

from vllm_plugin_lowbit.weight import Grid

EVERY_BYTE = 0x0101010101010101


def fields(stored: torch.Tensor, bits: int, run: int) -> torch.Tensor:
    """A byte for each field. Each `run` of bytes holds its lowest fields first, then its next."""
    if run % 8:
        lanes, mask = stored.reshape(len(stored), -1, run), (1 << bits) - 1
    else:  # Eight bytes at a time.
        lanes = aligned(stored).view(torch.int64).view(len(stored), -1, run // 8)
        mask = EVERY_BYTE * ((1 << bits) - 1)
    parts = [(lanes >> shift).bitwise_and_(mask) for shift in range(0, 8, bits)]
    return torch.stack(parts, dim=2).view(torch.uint8).view(len(stored), -1)


def aligned(stored: torch.Tensor) -> torch.Tensor:
    """A [rows, bytes] copy. numpy moves a block's field at once, where torch goes byte by byte."""
    whole = stored.numpy().view(f"V{stored.shape[-1]}").copy()
    return torch.from_numpy(whole.reshape(len(stored), -1).view("u1"))


def halves(stored: torch.Tensor, columns: int) -> Grid:
    return Grid(aligned(stored).view(torch.float16), 1, columns)
