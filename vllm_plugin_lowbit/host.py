"""How many cores and how much memory this process may really use."""

import ctypes
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

MEMBERSHIP = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")
C_LIBRARY = ctypes.CDLL(None)


def usable_cores() -> int:
    """The affinity mask, capped by every cgroup quota above us and by OMP_NUM_THREADS."""
    limits = [len(os.sched_getaffinity(0))]
    for group in _groups("cpu"):
        version_1 = _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        match _words(group / "cpu.max") or version_1:
            case [quota, period] if quota.isdigit():
                # Rounding up would get every thread throttled together.
                limits.append(int(quota) // int(period))
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
        limits.append(int(asked))
    return max(1, min(limits))


def free_memory() -> int:
    """Bytes that can still be allocated. Cached files count, since the kernel drops them."""
    limits = [psutil.virtual_memory().available]
    for group in _groups("memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        usage = _words(group / "memory.current") or _words(group / "memory.usage_in_bytes")
        if limit and usage and limit[0].isdigit():
            words = _words(group / "memory.stat")
            stats = dict(zip(words[::2], map(int, words[1::2]), strict=True))
            cached = sum(
                stats.get(f"total_{name}", stats.get(name, 0))
                for name in ("active_file", "inactive_file")
            )
            limits.append(int(limit[0]) - int(usage[0]) + cached)
    return max(0, min(limits))


def anonymous_bytes(pid: int | None = None) -> int:
    """What a process holds, without the files that it has mapped."""
    memory = psutil.Process(pid).memory_info()
    return memory.rss - memory.shared


def release_freed_memory() -> None:
    """Gives the system back the pages of freed tensors, which glibc otherwise keeps."""
    C_LIBRARY.malloc_trim(ctypes.c_size_t(0))


def size_text(size: float) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.2f} MiB"


def _groups(controller: str) -> Iterator[Path]:
    """Our cgroup and its ancestors, in either version. A container sees only the last of them."""
    for line in _text(MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = CGROUP_ROOT / controller if controllers else CGROUP_ROOT
            inside = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (inside, *inside.parents))


def _text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""


def _words(file: Path) -> list[str]:
    return _text(file).split()
