"""A file of `weight_cache`: runs of bytes that are mapped, and then notes on them in JSON.

It ends with the notes' checksum and their length. The notes have the checksum of each run.
"""

import contextlib
import ctypes
import json
import mmap
import os
import struct
import weakref
from pathlib import Path
from typing import Any, Self

import torch
import xxhash

from vllm_plugin_lowbit.host import C_LIBRARY
from vllm_plugin_lowbit.kernels.cpu.memory import allocate
from vllm_plugin_lowbit.serving.loading.identity import checksums
from vllm_plugin_lowbit.weight import ceil_div

ENDING = struct.Struct("<16sQ")
LONGEST_NOTES = 1 << 28


class WeightFile:
    def __init__(self, path: Path, flags: int) -> None:
        self.path, self._descriptor = path, os.open(path, flags | os.O_NONBLOCK, 0o444)
        weakref.finalize(self, os.close, self._descriptor)
        self.runs: list[torch.Tensor] = []
        self.notes: Any = None
        self._places: list[tuple[int, int, str]] = []  # Each run's start, size and checksum.
        self._stamp = self._new_stamp()

    @classmethod
    def open(cls, path: Path, key: str) -> Self:
        """Raises `ValueError` unless all of it is as it was written, and under this key."""
        file = cls(path, os.O_RDONLY)
        if (end := file._stamp[0] - ENDING.size) < 0:
            raise ValueError("it is cut short")
        checksum, length = ENDING.unpack(os.pread(file._descriptor, ENDING.size, end))
        fits = length <= min(end, LONGEST_NOTES)
        text = os.pread(file._descriptor, length, end - length) if fits else b""
        if xxhash.xxh3_128_digest(text) != checksum:
            raise ValueError("it is damaged")
        stored_key, file._places, file.notes = json.loads(text)
        if stored_key != key:
            raise ValueError("the model's files, its config or the installed packages have changed")
        if file._end() > end:
            raise ValueError("it is cut short")
        file.runs = [_mapped(file._descriptor, start, size) for start, size, _ in file._places]
        if not file._is_whole():
            raise ValueError("it is damaged")
        return file

    @classmethod
    def create(cls, path: Path) -> Self:
        path.unlink(missing_ok=True)
        return cls(path, os.O_RDWR | os.O_CREAT | os.O_EXCL)

    def append(self, data: torch.Tensor) -> int:
        """Returns the number of its run."""
        start = ceil_div(self._end(), mmap.PAGESIZE) * mmap.PAGESIZE
        self._write(data.numpy().data, start)
        self._places.append((start, len(data), checksums([data])[0]))
        self.runs.append(_mapped(self._descriptor, start, len(data)))
        return len(self.runs) - 1

    def publish(self, path: Path, key: str, notes: object) -> None:
        text = json.dumps([key, self._places, notes]).encode()
        ending = ENDING.pack(xxhash.xxh3_128_digest(text), len(text))
        self._write(memoryview(text + ending), self._end())
        self.path = self.path.replace(path)
        self._stamp = self._new_stamp()

    def abandon(self) -> None:
        """Its runs move into memory, so that the disk gets its room back."""
        with contextlib.suppress(OSError):
            self.path.unlink()
        for run in self.runs:
            run.set_(allocate(len(run)).copy_(run).untyped_storage())

    def check_unchanged(self) -> None:
        """A mapping shows whatever is written to its file."""
        if (stamp := self._new_stamp()) != self._stamp:
            if stamp[0] < self._end() or not self._is_whole():
                raise RuntimeError(
                    f"{self.path} was altered while its weights were in use. Start again, and "
                    "lowbit will make it anew."
                )
            self._stamp = stamp

    def _is_whole(self) -> bool:
        return checksums(self.runs) == [checksum for *_, checksum in self._places]

    def _new_stamp(self) -> tuple[int, int]:
        facts = os.fstat(self._descriptor)
        return facts.st_size, facts.st_mtime_ns

    def _end(self) -> int:
        return sum(self._places[-1][:2]) if self._places else 0

    def _write(self, data: memoryview, start: int) -> None:
        done = 0
        while done < len(data):
            done += os.pwrite(self._descriptor, data[done:], start + done)


def _mapped(descriptor: int, start: int, size: int) -> torch.Tensor:
    """Python's `mmap` would keep a descriptor open for each of hundreds of runs."""
    call = C_LIBRARY["mmap"]
    call.restype = ctypes.c_long
    arguments = 0, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, start
    if (address := call(*map(ctypes.c_long, arguments))) == -1:
        raise OSError("its file system cannot map files")
    span = ctypes.c_void_p(address), ctypes.c_size_t(size)
    C_LIBRARY.madvise(*span, mmap.MADV_HUGEPAGE)
    memory = (ctypes.c_uint8 * size).from_address(address)
    weakref.finalize(memory, C_LIBRARY.munmap, *span).atexit = False
    return torch.frombuffer(memory, dtype=torch.uint8)
