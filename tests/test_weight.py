from dataclasses import replace

import pytest
import torch

from tests.support.weights import SCHEMES, integers
from vllm_plugin_lowbit import QuantizedWeight
from vllm_plugin_lowbit.weight import Grid

every_scheme = pytest.mark.parametrize("scheme", SCHEMES)


def test_dequantize_follows_the_formula():
    weight = QuantizedWeight(
        torch.tensor([[0, 3, 2], [1, 1, 3]], dtype=torch.uint8),
        bits=2,
        scales=(Grid(torch.tensor([[0.5, 2], [1, 4]]), 1, 2), Grid(torch.tensor([[10.0]]), 2, 3)),
        zero=Grid(torch.tensor([[1, 0], [2, 1]], dtype=torch.uint8), 1, 2),
        permutation=torch.tensor([2, 0, 1]),
    )
    assert weight.dequantize().tolist() == [[10, 40, -5], [-10, 80, -10]]


@every_scheme
def test_slices_of_slices_may_start_inside_blocks(scheme):
    whole = SCHEMES[scheme](300, 400)
    part = (
        whole.slice_rows(70, 290).slice_rows(65, 200).slice_columns(50, 390).slice_columns(90, 300)
    )
    expected = whole.dequantize()[135:270]
    if whole.permutation is None:
        assert torch.equal(part.dequantize(), expected[:, 140:350])
    else:
        kept = torch.zeros(400).index_fill_(0, whole.permutation[140:350], 1)
        assert torch.equal(part.dequantize(), expected * kept)


@every_scheme
def test_concat_and_take_rows_keep_each_rows_scales(scheme):
    whole = SCHEMES[scheme](200, 96)
    joined = QuantizedWeight.concat([whole.slice_rows(130, 200), whole.slice_rows(0, 130)])
    rolled = torch.arange(200).roll(70)
    assert torch.equal(joined.dequantize(), whole.dequantize()[rolled])
    assert torch.equal(whole.take_rows(rolled).dequantize(), whole.dequantize()[rolled])


def test_concat_refuses_different_schemes():
    with pytest.raises(ValueError, match="differ"):
        QuantizedWeight.concat([integers(8, 64, group=32), integers(8, 64, group=64)])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bits": 9}, "bits from 2 to 8"),
        ({"scales": (Grid(torch.ones(2, 8), 1, 32),)}, r"need a grid of \[8, 2\], not \[2, 8\]"),
        ({"permutation": torch.zeros(64, dtype=torch.long)}, "different input"),
        ({"permutation": torch.arange(1, 65)}, "different input"),
        ({"table": (1.0,) * 8}, "16 entries"),
    ],
)
def test_inconsistent_parts_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        replace(integers(8, 64), **change)
