import os

import pytest

from vllm_plugin_lowbit import host


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """A host of 64 cores, and a way to lay out the cgroup files that limit us on it."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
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
