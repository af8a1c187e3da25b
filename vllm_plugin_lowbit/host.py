"""How many cores and how much memory this process may really use."""

import ctypes
import gc
import os
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

from vllm_plugin_lowbit.topology import physical_cores

MEMBERSHIP = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")
MAPPED_FILES = Path("/proc/self/maps")
C_LIBRARY = ctypes.CDLL(None)
OPENMP_BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")
# So few threads cannot keep memory busy, and two on one core then do more than one.
FEW_THREADS = 4


def usable_cores(as_asked: bool = True) -> int:
    """The physical cores of the affinity mask, or OMP_NUM_THREADS, within every cgroup's quota.

    It first undoes OpenMP's pinning, so that threads started from here can reach these cores.
    """
    undo_openmp_pinning()
    cpus = os.sched_getaffinity(0)
    limits = [len(cpus)]
    for group in _groups("cpu"):
        version_1 = _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        match _words(group / "cpu.max") or version_1:
            case [quota, period] if quota.isdigit():
                # Rounding up would get every thread throttled together.
                limits.append(int(quota) // int(period))
    asked = os.environ.get("OMP_NUM_THREADS", "") if as_asked else ""
    limits.append(int(asked) if asked.isdigit() else max(FEW_THREADS, physical_cores(cpus)))
    return max(1, min(limits))


def undo_openmp_pinning() -> None:
    """Gives this thread back the cores that it had before torch was imported.

    Asked to bind threads, libgomp pins the thread that loads it to its first place, and every later
    thread and child process inherits that. Its places are all that is left of the first mask.
    """
    if not any(name in os.environ for name in OPENMP_BINDING):
        return
    copies = set(re.findall(r" (/.*/libgomp[^/\n]*\.so[.\d]*)$", _text(MAPPED_FILES), re.M))
    places = [place for file in copies for place in _openmp_places(file)]
    if os.sched_getaffinity(0) in places:
        os.sched_setaffinity(0, set().union(*places))


def free_memory() -> int:
    """Bytes that can still be allocated. Cached files count, since the kernel drops them."""
    limits = [psutil.virtual_memory().available]
    for group in _groups("memory"):
        # Past `memory.high` nothing is killed, but the process is slowed almost to a halt.
        for limit, usage in (
            ("max", "current"),
            ("high", "current"),
            ("limit_in_bytes", "usage_in_bytes"),
        ):
            if (room := _room(group, limit, usage)) is not None:
                limits.append(room + _cached_files(group))
    return max(0, min(limits))


def free_swap() -> int:
    """Bytes that can be swapped out, on top of `free_memory()`."""
    limits = [psutil.swap_memory().free]
    for group in _groups("memory"):
        for limit in ("swap.max", "swap.high"):
            if (room := _room(group, limit, "swap.current")) is not None:
                limits.append(room)
        # Version 1 limits memory and swap together.
        if (both := _room(group, "memsw.limit_in_bytes", "memsw.usage_in_bytes")) is not None:
            limits.append(both + _cached_files(group) - free_memory())
    return max(0, min(limits))


def anonymous_bytes(pid: int | None = None) -> int:
    """What a process holds, without the files that it has mapped."""
    memory = psutil.Process(pid).memory_info()
    return memory.rss - memory.shared


def release_freed_memory() -> None:
    """Gives the system back the pages of freed tensors, which glibc otherwise keeps."""
    C_LIBRARY.malloc_trim(ctypes.c_size_t(0))


def settle_before_fork() -> None:
    """Leaves this process with as little as possible that a fork would copy."""
    gc.collect()
    gc.freeze()  # A collection writes to every object, so the fork would copy their pages.
    release_freed_memory()


def size_text(size: float) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.2f} MiB"


def _openmp_places(file: str) -> Iterator[set[int]]:
    library = ctypes.CDLL(file)
    for place in range(library.omp_get_num_places()):
        cores = (ctypes.c_int * library.omp_get_place_num_procs(place))()
        library.omp_get_place_proc_ids(place, cores)
        yield set(cores)


def _groups(controller: str) -> Iterator[Path]:
    """Our cgroup and its ancestors, in either version. A container sees only the last of them."""
    for line in _text(MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = CGROUP_ROOT / controller if controllers else CGROUP_ROOT
            inside = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (inside, *inside.parents))


def _room(group: Path, limit: str, usage: str) -> int | None:
    """What is left under one of a cgroup's memory limits, if that is set."""
    match _words(group / f"memory.{limit}") + _words(group / f"memory.{usage}"):
        case [most, used] if most.isdigit():
            return int(most) - int(used)
    return None


def _cached_files(group: Path) -> int:
    words = _words(group / "memory.stat")
    stats = dict(zip(words[::2], map(int, words[1::2]), strict=True))
    return sum(
        stats.get(f"total_{name}", stats.get(name, 0)) for name in ("active_file", "inactive_file")
    )


def _text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""


def _words(file: Path) -> list[str]:
    return _text(file).split()
