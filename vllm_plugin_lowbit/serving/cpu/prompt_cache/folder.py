"""The files of a prompt cache. Each is an entry's bytes and then their checksum."""

import contextlib
import fcntl
import os
import re
import stat
import time
from collections.abc import Iterator
from pathlib import Path

import xxhash

SUBFOLDER = "lowbit-prompts"
OURS = re.compile(r"[0-9a-f]{64}\.\d+\.block")
PARTIAL, TOTAL = "next.partial", "total.bytes"
CHECKSUM_BYTES = 16
KEPT_SHARE = 0.9  # Of the limit, so that the folder is seldom listed.
FLAGS = os.O_NOFOLLOW | os.O_NONBLOCK


def entry_path(option: str, name: str, rank: int = 0) -> str:
    return f"{option}/{SUBFOLDER}/{name}.{rank}.block"


class PromptFolder:
    """Any number of processes may share one. Every method may raise `OSError`."""

    def __init__(self, option: str, limit: int, rank: int) -> None:
        self._option, self._limit, self._rank = option, limit, rank
        self.path = Path(option, SUBFOLDER)

    def prepare(self) -> None:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path.mkdir(mode=0o700, exist_ok=True)
        facts = self.path.lstat()
        if not stat.S_ISDIR(facts.st_mode) or facts.st_uid != os.geteuid():
            raise PermissionError(f"{self.path} is a link, or belongs to another user")
        if facts.st_mode & 0o077:
            self.path.chmod(0o700)

    def read(self, name: str, target: memoryview) -> bool:
        """Whether the entry is whole. One that is not is removed."""
        checksum, file = bytearray(CHECKSUM_BYTES + 1), self._file(name)
        with _opened(file, os.O_RDONLY) as descriptor:
            size = os.preadv(descriptor, [target, checksum], 0)
        if size == len(target) + CHECKSUM_BYTES and checksum[:-1] == _checksum(file, target):
            return True
        file.unlink()
        return False

    def mark_used(self, name: str) -> bool:
        """Whether it is there."""
        try:
            now = time.time_ns()  # The system's own stamps are too coarse to order a batch.
            os.utime(self._file(name), ns=(now, now), follow_symlinks=False)
        except FileNotFoundError:
            return False
        return True

    def write(self, name: str, data: memoryview) -> None:
        if (size := len(data) + CHECKSUM_BYTES) > self._limit:
            return
        file, partial = self._file(name), self.path / PARTIAL
        with self._locked():
            partial.unlink(missing_ok=True)
            self._reserve(size)
            try:
                with _opened(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as descriptor:
                    if os.writev(descriptor, [data, _checksum(file, data)]) != size:
                        raise OSError("its disk is full")
                partial.replace(file)
            finally:
                partial.unlink(missing_ok=True)
        self.mark_used(name)

    def trim(self) -> None:
        with self._locked():
            (self.path / TOTAL).unlink(missing_ok=True)
            self._reserve(0)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        self.prepare()  # Someone may have cleared the cache by removing it.
        with _opened(self.path, os.O_RDONLY) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield

    def _reserve(self, size: int) -> None:
        """The total that all writers share may be too high, which only gets it counted again."""
        with _opened(self.path / TOTAL, os.O_RDWR | os.O_CREAT) as descriptor:
            text = os.read(descriptor, 20)
            total = int(text) if text.isdigit() else None
            if total is None or total + size > self._limit:
                total = self._drop_oldest(size)
            os.pwrite(descriptor, b"%020d" % (total + size), 0)

    def _drop_oldest(self, size: int) -> int:
        """Makes room for so many more bytes, and returns those that are left."""
        entries = []
        for file in list(os.scandir(self.path)):
            with contextlib.suppress(FileNotFoundError):
                if OURS.fullmatch(file.name) and file.is_file(follow_symlinks=False):
                    entries.append((file.stat().st_mtime_ns, file.stat().st_size, file.path))
        total = sum(held for _, held, _ in entries)
        most = KEPT_SHARE * self._limit if total + size > self._limit else self._limit
        for _, held, path in sorted(entries):
            if total + size <= most:
                break
            Path(path).unlink(missing_ok=True)
            total -= held
        return total

    def _file(self, name: str) -> Path:
        return Path(entry_path(self._option, name, self._rank))


def _checksum(file: Path, data: memoryview) -> bytes:
    """With the name, so that no entry passes for another."""
    digest = xxhash.xxh3_128(file.name.encode())
    digest.update(data)
    return digest.digest()


@contextlib.contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags | FLAGS, 0o600)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
