"""Taking the fields of ggml's blocks apart. Each comes as [rows, blocks, bytes]."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple, Self, cast

import torch

from vllm_plugin_lowbit.stored_codes import Places, StoredCodes, bytes_under, taken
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


class Plane(NamedTuple):
    """Some bits of every code, as `fields` takes them."""

    stored: torch.Tensor
    bits: int
    run: int


@dataclass(frozen=True, eq=False)
class BlockCodes(StoredCodes):
    planes: tuple[Plane, ...]  # The low bits first. All are views of the same blocks.
    flip: int

    def unpack(self) -> torch.Tensor:
        codes, shift = torch.tensor(self.flip, dtype=torch.uint8), 0
        for stored, bits, run in self.planes:
            codes = (
                fields(taken(stored, 0, self.rows), bits, run).bitwise_left_shift_(shift) ^ codes
            )
            shift += bits
        return taken(codes, 1, self.columns)

    def places(self) -> Places:
        columns = [
            _places_in_row(*stored.shape[1:], stored.stride(1), bits, run)
            + 8 * stored.storage_offset()
            for stored, bits, run in self.planes
        ]
        first, widths = self.planes[0].stored, tuple(plane.bits for plane in self.planes)
        rows, own = self.rows * (8 * first.stride(0)), taken(torch.stack(columns), 1, self.columns)
        return Places(bytes_under(first), rows, own.contiguous(), widths, self.flip)

    def extended(self, rows: int) -> Self:
        """With the rows that follow these in memory, up to so many in all."""
        planes = (
            Plane(stored.as_strided((rows, *stored.shape[1:]), stored.stride()), bits, run)
            for stored, bits, run in self.planes
        )
        return replace(self, rows=torch.arange(rows), planes=tuple(planes))


def codes_of(*planes: tuple[torch.Tensor, int, int], flip: int = 0) -> torch.Tensor:
    stored, bits, _ = planes[0]
    rows, columns = torch.arange(len(stored)), torch.arange(stored[0].numel() * 8 // bits)
    return cast(torch.Tensor, BlockCodes(rows, columns, tuple(map(Plane._make, planes)), flip))


@functools.lru_cache(64)
def _places_in_row(blocks: int, size: int, block_size: int, bits: int, run: int) -> torch.Tensor:
    bytes_ = torch.arange(blocks)[:, None] * block_size + torch.arange(size)
    return (8 * bytes_.view(-1, 1, run) + torch.arange(0, 8, bits)[:, None]).flatten()


def aligned(stored: torch.Tensor) -> torch.Tensor:
    """A [rows, bytes] copy. numpy moves a block's field at once, where torch goes byte by byte."""
    size = stored.shape[-1]
    whole = stored.numpy().view(f"u{size}" if size in (1, 2, 4, 8) else f"V{size}").copy()
    return torch.from_numpy(whole.reshape(len(stored), -1).view("u1"))


def halves(stored: torch.Tensor, columns: int) -> Grid:
    return Grid(aligned(stored).view(torch.float16), 1, columns)
