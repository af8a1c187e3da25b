"""Which CPUs share a core, and which share memory as one NUMA node."""

import ctypes
import os
import platform
from collections.abc import Set
from pathlib import Path

SYSTEM = Path("/sys/devices/system")
C_LIBRARY = ctypes.CDLL(None)
# The C library has no functions for mbind and get_mempolicy.
POLICY_CALLS = {"x86_64": (237, 239), "aarch64": (235, 236)}
DEFAULT_POLICY, INTERLEAVE = 0, 3


def physical_cores(cpus: Set[int]) -> int:
    siblings = (_listed(SYSTEM / f"cpu/cpu{cpu}/topology/thread_siblings_list") for cpu in cpus)
    return len({min(each, default=cpu) for cpu, each in zip(cpus, siblings, strict=True)})


def nodes(cpus: Set[int]) -> dict[int, set[int]]:
    """By their numbers, with their share of these CPUs. Nodes that have none are left out."""
    numbers = sorted(_listed(SYSTEM / "node/has_cpu"))
    shares = {each: _listed(SYSTEM / f"node/node{each}/cpulist") & cpus for each in numbers}
    return {number: share for number, share in shares.items() if share}


def cpus_of_rank(rank: int, ranks: int, cpus: Set[int]) -> set[int]:
    """Those of its own nodes, if that gives every rank as many. Otherwise all."""
    shares = list(nodes(cpus).values())
    if len(set(map(len, shares))) != 1 or (len(shares) % ranks and ranks % len(shares)):
        return set(cpus)
    first = rank * len(shares) // ranks
    return set().union(*shares[first : first + max(1, len(shares) // ranks)])


def spread_over_nodes(address: int, size: int) -> None:
    """Has untouched pages take turns among this process's nodes, so that all their channels work.

    A policy from `numactl` stays. If the system refuses, a page lies where it is first written.
    """
    own = nodes(os.sched_getaffinity(0))
    if len(own) < 2 or platform.machine() not in POLICY_CALLS:
        return
    bind, get_policy = POLICY_CALLS[platform.machine()]
    policy = ctypes.c_int(DEFAULT_POLICY)
    _system_call(get_policy, ctypes.addressof(policy), 0, 0, 0, 0)
    if policy.value == DEFAULT_POLICY:
        mask = (ctypes.c_uint64 * (max(own) // 64 + 1))()
        for node in own:
            mask[node // 64] |= 1 << node % 64
        _system_call(bind, address, size, INTERLEAVE, ctypes.addressof(mask), 64 * len(mask) + 1, 0)


def _system_call(*numbers: int) -> int:
    return C_LIBRARY.syscall(*map(ctypes.c_long, numbers))


def _listed(file: Path) -> set[int]:
    """The numbers in a list such as 0-3,8. A sandbox may hide the file."""
    text = file.read_text().strip() if os.access(file, os.R_OK) else ""
    ranges = [list(map(int, part.split("-"))) for part in text.split(",") if part]
    return {number for ends in ranges for number in range(ends[0], ends[-1] + 1)}
