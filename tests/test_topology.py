"""Made-up /sys trees, since no test machine has several nodes."""

import ctypes
import mmap
import os
from pathlib import Path

import pytest

from vllm_plugin_lowbit import host, topology

TWO_SOCKETS = {0: "0-15,32-47", 1: "16-31,48-63"}
FOUR_NODES = {0: "0-15", 1: "16-31", 4: "32-47", 65: "48-63"}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """64 CPUs, where n and n + 32 share a core."""
    monkeypatch.setattr(topology, "SYSTEM", tmp_path)
    monkeypatch.setattr(host, "MEMBERSHIP", Path(os.devnull))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    def lay_out(nodes, allowed=range(64)):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))
        files = {f"node/node{number}/cpulist": cpus for number, cpus in nodes.items()}
        files["node/has_cpu"] = ",".join(map(str, nodes))
        for cpu in range(64):
            files[f"cpu/cpu{cpu}/topology/thread_siblings_list"] = f"{cpu % 32},{cpu % 32 + 32}"
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return set(allowed)

    return lay_out


@pytest.mark.parametrize(
    ("allowed", "threads"),
    [(range(64), 32), (range(40), 32), (range(8), 8), ([0, 32], 2), ([0, 1, 2, 32, 33, 34], 4)],
)
def test_a_core_gets_one_thread_unless_cores_are_few(machine, allowed, threads):
    machine(TWO_SOCKETS, allowed)
    assert host.usable_cores() == threads


def test_omp_num_threads_can_ask_for_both_threads_of_a_core(machine, monkeypatch):
    machine(TWO_SOCKETS)
    monkeypatch.setenv("OMP_NUM_THREADS", "100")
    assert host.usable_cores() == 64


def test_without_sys_every_cpu_is_a_core_and_no_rank_is_bound(machine):
    assert topology.physical_cores({0, 1, 5}) == 3
    assert topology.cpus_of_rank(1, 2, {0, 1, 5}) == {0, 1, 5}


@pytest.mark.parametrize(
    ("nodes", "allowed", "expected"),
    [
        (TWO_SOCKETS, range(32), [(0, 16), (16, 32)]),
        (TWO_SOCKETS, range(32), [(0, 16), (0, 16), (16, 32), (16, 32)]),
        (TWO_SOCKETS, range(32), [(0, 32)] * 3),
        (TWO_SOCKETS, range(18), [(0, 18)] * 2),
        (FOUR_NODES, range(64), [(0, 32), (32, 64)]),
        (FOUR_NODES, range(16, 48), [(16, 32), (32, 48)]),
    ],
)
def test_ranks_keep_to_their_nodes_where_that_is_fair(machine, nodes, allowed, expected):
    cpus, ranks = machine(nodes, allowed), len(expected)
    found = [topology.cpus_of_rank(rank, ranks, cpus) for rank in range(ranks)]
    assert found == [set(range(*ends)) for ends in expected]


@pytest.mark.parametrize(
    ("allowed", "policy", "masks"),
    [
        (range(64), 0, [[0b10011, 0b10]]),
        (range(16, 48), 0, [[0b10010]]),
        (range(16), 0, []),
        (range(64), 2, []),
    ],
)
def test_memory_is_spread_over_our_nodes_unless_numactl_chose(
    machine, monkeypatch, allowed, policy, masks
):
    machine(FOUR_NODES, allowed)
    asked = []

    def system_call(number, address, *others):
        if address == 4096:
            size, mode, mask, bits, _ = others
            assert (size, mode) == (8192, topology.INTERLEAVE)
            asked.append(list((ctypes.c_uint64 * (bits // 64)).from_address(mask)))
        else:
            ctypes.c_int.from_address(address).value = policy

    monkeypatch.setattr(topology, "_system_call", system_call)
    topology.spread_over_nodes(4096, 8192)
    assert asked == masks


def test_the_real_system_call_leaves_memory_usable(machine):
    machine(TWO_SOCKETS)
    memory = mmap.mmap(-1, 1 << 16, flags=mmap.MAP_PRIVATE)
    topology.spread_over_nodes(ctypes.addressof(ctypes.c_char.from_buffer(memory)), len(memory))
    memory[:] = b"x" * len(memory)
    assert memory[-1:] == b"x"
