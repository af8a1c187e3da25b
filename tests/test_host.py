import importlib.util
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from vllm_plugin_lowbit import host, topology


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """A host of 64 cores, and a way to lay out the cgroup files that limit us on it."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setattr(topology, "SYSTEM", tmp_path)
    monkeypatch.setattr(host, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    def lay_out(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return lay_out


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/a/b", {"a/cpu.max": "350000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("2:cpu,cpuacct:/docker/x", {"cpu/cpu.cfs_quota_us": 200, "cpu/cpu.cfs_period_us": 100}, 2),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100}, 64),
    ],
)
def test_threads_follow_the_quota(cgroups, membership, files, cores):
    cgroups(membership, files)
    assert host.usable_cores() == cores


@pytest.mark.parametrize(
    ("membership", "names"),
    [
        ("0::/a/b", ["a/memory.max", "a/memory.current", "a/memory.stat"]),
        (
            "4:memory:/",
            [f"memory/memory.{n}" for n in ("limit_in_bytes", "usage_in_bytes", "stat")],
        ),
    ],
)
def test_cached_files_count_as_free_memory(cgroups, membership, names):
    cgroups(
        membership,
        dict(zip(names, [4000, 3900, "active_file 700\ninactive_file 200"], strict=True)),
    )
    assert host.free_memory() == 1000


@pytest.mark.parametrize(
    ("membership", "files", "memory", "swap"),
    [
        ("0::/", {"max": "max", "high": "max", "current": 1, "swap.max": "max"}, 9000, 5000),
        ("0::/", {"max": 4000, "high": 3000, "current": 1000}, 2000, 5000),
        ("0::/", {"max": "max", "high": 3000, "current": 3100}, 0, 5000),
        ("0::/", {"swap.max": 0, "swap.current": 0}, 9000, 0),
        ("0::/a/b", {"swap.max": 700, "swap.high": "max", "swap.current": 200}, 9000, 500),
        ("4:memory:/", {"limit": 4000, "usage": 1000, "memsw.limit": 4000}, 3000, 0),
        ("4:memory:/", {"limit": 4000, "usage": 1000, "memsw.limit": 4500}, 3000, 500),
        ("4:memory:/", {"limit": 2**62, "usage": 1000, "memsw.limit": 2**62}, 9000, 5000),
    ],
)
def test_every_limit_on_memory_and_swap_counts(
    cgroups, monkeypatch, membership, files, memory, swap
):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=9000))
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(free=5000))
    pattern = "memory.{}"
    if "memory" in membership:
        pattern, files = "memory/memory.{}_in_bytes", files | {"memsw.usage": files["usage"]}
    cgroups(membership, {pattern.format(name): value for name, value in files.items()})
    assert (host.free_memory(), host.free_swap()) == (memory, swap)


# Loads torch's OpenMP library as `import torch` would, which takes seconds.
UNDER_OPENMP = """
import ctypes, os, sys
from pathlib import Path
from vllm_plugin_lowbit import host, topology

os.sched_setaffinity(0, map(int, sys.argv[2:]))
ctypes.CDLL(sys.argv[1])
host.MEMBERSHIP = topology.SYSTEM = Path(os.devnull)
print(host.usable_cores(), *sorted(os.sched_getaffinity(0)))
"""


@pytest.mark.parametrize("setting", [{"OMP_PROC_BIND": "true"}, {"OMP_PLACES": "cores"}])
@pytest.mark.parametrize("taken", [slice(None), slice(-1, None)], ids=["all", "taskset"])
def test_openmp_binding_leaves_the_cores_that_were_given(setting, taken):
    packages = Path(importlib.util.find_spec("torch").origin).parents[1]
    library = next(packages.glob("torch*/**/libgomp*.so*"))
    given = [str(core) for core in sorted(os.sched_getaffinity(0))[taken]]
    environment = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"} | setting
    command = [sys.executable, "-c", UNDER_OPENMP, library, *given]
    output = subprocess.check_output(command, env=environment, text=True)
    assert output.split() == [str(len(given)), *given]
