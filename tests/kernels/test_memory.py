"""Loading gives its scratch memory back, without paying for that at every matrix."""

import pytest

from vllm_plugin_lowbit import host
from vllm_plugin_lowbit.kernels.cpu import memory


@pytest.fixture(autouse=True)
def _nothing_allocated(monkeypatch):
    monkeypatch.setattr(memory, "_allocated", 0)
    monkeypatch.setattr(memory, "_allocated_at_release", 0)


def test_holes_in_the_heap_go_back_to_the_system():
    size = 1 << 16
    blocks = [b"x" * size for _ in range(2000)]
    del blocks[::2]
    before = host.anonymous_bytes()
    memory.allocate(4096)
    assert before - host.anonymous_bytes() > size * len(blocks) / 2


def test_releases_grow_rarer_as_the_model_grows(monkeypatch):
    experts, released_at = [], []
    monkeypatch.setattr(host, "release_freed_memory", lambda: released_at.append(len(experts)))
    while len(experts) < 10_000:
        experts.append(len(memory.allocate(4096)))
    assert len(released_at) < 200
    assert released_at[-1] > 9_000
