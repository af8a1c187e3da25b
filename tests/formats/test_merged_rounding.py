import pytest
import torch

from vllm_plugin_lowbit.formats.merged_rounding import merged_runs
from vllm_plugin_lowbit.formats.rounding import round_to_nearest


def in_8_bits(values):
    return (round_to_nearest(values, "int8").dequantize(),) * 2


@pytest.mark.parametrize(("rows", "rank"), [(1024, 8), (192, 16), (64, 64)])
def test_an_adapter_smaller_than_a_step_is_kept_at_little_cost(rows, rank):
    base = round_to_nearest(torch.randn(rows, 256), "int8").dequantize()
    down, up = torch.randn(rank, 256), torch.randn(rows, rank) * 0.004 / rank**0.5
    change = up @ down
    merged = torch.cat(list(merged_runs(lambda a, b: base[a:b].clone(), down, up, in_8_bits)))
    nearest = in_8_bits(base + change)[0]

    def share_kept(result):
        return ((result - base) * change).sum() / change.square().sum()

    assert share_kept(nearest) < 0.3
    assert share_kept(merged) > (0.8 if rows > 100 else share_kept(nearest) * 0.9)
    assert (merged - base - change).std() < 0.5 * base.abs().max() / 127


@pytest.mark.parametrize("size", [0.02, 0.2, 2])
def test_an_adapter_that_rounding_does_not_undo_is_rounded_plainly(size):
    base = round_to_nearest(torch.randn(64, 128), "int4").dequantize()
    down, up = torch.randn(2, 128), torch.randn(64, 2) * size
    merged = torch.cat(list(merged_runs(lambda a, b: base[a:b].clone(), down, up, in_8_bits)))
    assert torch.equal(merged, in_8_bits(torch.addmm(base, up, down))[0])
