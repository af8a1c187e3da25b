"""Keeps the pages of a mapped checkpoint from adding up in a process's memory as it is read."""

import bisect
import ctypes
import mmap
from collections.abc import Iterable
from pathlib import Path

import torch

from vllm_plugin_lowbit.host import C_LIBRARY


class MappedPages:
    """The mapped files that hold these tensors, which nobody may write to."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        lines = [line.split() for line in Path("/proc/self/maps").read_bytes().splitlines()]
        spans = [tuple(int(end, 16) for end in line[0].split(b"-")) for line in lines]
        of_files = [span for span, line in zip(spans, lines, strict=True) if int(line[4])]
        # Holding a tensor keeps its mapping, so that no other memory takes those addresses.
        self._held: dict[tuple[int, ...], torch.Tensor] = {}
        for tensor in tensors:
            before = bisect.bisect(of_files, tensor.data_ptr(), key=lambda span: span[0])
            if before and tensor.data_ptr() < of_files[before - 1][1]:
                self._held[of_files[before - 1]] = tensor

    def release(self) -> None:
        """They stay in the page cache, and come back if they are read again."""
        for start, stop in self._held:
            size = ctypes.c_size_t(stop - start)
            C_LIBRARY.madvise(ctypes.c_void_p(start), size, mmap.MADV_DONTNEED)
