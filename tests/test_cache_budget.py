import pytest

from vllm_plugin_lowbit.serving.cpu.cache_budget import GIB, cache_budget


@pytest.mark.parametrize(
    ("free", "per_sequence", "budget"),
    [
        (8, 1 / 8, 2),
        (40, 1 / 8, 10),
        (500, 1 / 8, 16),
        (8, 1 / 1024, 1 / 8),
        (64, 16, 18),
        (3, 16, 1.5),
    ],
)
def test_the_cache_takes_a_modest_share(free, per_sequence, budget):
    assert cache_budget(free * GIB, int(per_sequence * GIB), 128) == budget * GIB
