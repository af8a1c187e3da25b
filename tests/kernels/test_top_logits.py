import pytest
import torch

import vllm_plugin_lowbit.kernels.cpu.library  # noqa: F401

pytestmark = pytest.mark.usefixtures("isa")


def by_sorting(logits, k, p):
    values, order = logits.double().sort(descending=True, stable=True)
    values[k:] = -torch.inf
    weights = values.softmax(0)
    if p < 1:
        values[weights.cumsum(0) - weights >= p] = -torch.inf
    return values.float()[order.argsort()]


def keep_top(logits, k, p):
    kept = logits.clone()[None]
    torch.ops.lowbit.keep_top_(kept, torch.tensor([k], dtype=torch.int32), torch.tensor([float(p)]))
    return kept[0]


@pytest.mark.parametrize("k", [1, 7, 999, 5000])
@pytest.mark.parametrize("p", [1e-6, 0.5, 0.95, 1])
@pytest.mark.parametrize("spread", [0.1, 5])
def test_the_kept_tokens_are_those_that_a_sort_gives(k, p, spread):
    logits = torch.randn(1003) * spread
    logits[::9] = -torch.inf
    for values in (logits, logits.bfloat16().float()):  # The second has ties.
        assert torch.equal(keep_top(values, k, p), by_sorting(values, k, p))


def test_each_row_has_its_own_limits():
    logits = torch.randn(3, 50)
    torch.ops.lowbit.keep_top_(logits, torch.tensor([2, 50, 9], dtype=torch.int32), None)
    assert logits.isfinite().sum(1).tolist() == [2, 50, 9]
