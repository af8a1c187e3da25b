"""A matrix from before its rounding is told apart from one that was trained further."""

import gguf
import pytest
import torch

from vllm_plugin_lowbit.formats.gguf import read_blocks
from vllm_plugin_lowbit.formats.precision import precision_of
from vllm_plugin_lowbit.formats.rounding import round_to_nearest


def rounded(original, kind):
    if kind.islower():
        return round_to_nearest(original, kind)
    blocks = gguf.quants.quantize(original.numpy(), gguf.GGMLQuantizationType[kind])
    return read_blocks(torch.from_numpy(blocks), kind)


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        *[("Q8_0", 0.03), ("Q5_1", 0.1), ("Q4_0", 0.2), ("MXFP4", 0.25)],
        *[("int8", 0.03), ("int4", 0.2), ("fp8", 0.1)],
    ],
)
def test_the_original_passes_and_a_changed_matrix_does_not(kind, change):
    original = torch.randn(500, 512) * (torch.rand(500, 1) + 0.5)
    weight = rounded(original, kind)
    served = weight.dequantize()
    allowed = precision_of(weight).allowed_errors(served)
    trained = original + change * original.std(1, keepdim=True) * torch.randn_like(original)
    assert ((original - served).square().mean(1).sqrt() <= allowed).all()
    assert ((trained - served).square().mean(1).sqrt() > allowed).all()


def test_vectors_are_far_coarser_than_their_table():
    weight = rounded(torch.randint(-1, 2, (8, 256)).float(), "TQ1_0")
    assert precision_of(weight).share == 0.25
