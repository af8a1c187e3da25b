import subprocess
import sys

import gguf
import pytest
import torch

from tests.support.gguf_files import Type, encode, random_blocks
from tests.without_gpu.dry_run import dry_run, pack_on_the_host
from vllm_plugin_lowbit import kernels
from vllm_plugin_lowbit.formats.gguf import read_blocks
from vllm_plugin_lowbit.formats.gguf.blocks import LOSSLESS, can_decode

FLOATS = ["F32", "F16", "BF16"]
QUANTIZED = [kind for kind in LOSSLESS if kind not in FLOATS]
LOSSY = [kind.name for kind in Type if kind.name not in LOSSLESS and can_decode(kind)]


def blocks_and_values(kind, rows, columns):
    data = random_blocks(kind, rows, columns)
    return torch.from_numpy(data), torch.from_numpy(gguf.dequantize(data, Type[kind]))


def assert_same_to_rounding(actual, expected):
    """A sum with a minimum may cancel, so the bound follows the largest value of the block."""
    largest = expected.unflatten(1, (-1, 32)).abs().amax(2).repeat_interleave(32, 1)
    assert ((actual - expected).abs() <= 3e-7 * largest).all()


@pytest.mark.parametrize("kind", QUANTIZED)
@pytest.mark.parametrize("shape", [(1, 256), (21, 768), (2100, 512)])
def test_values_are_those_of_the_gguf_package(kind, shape):
    data, expected = blocks_and_values(kind, *shape)
    untouched = data.clone()
    weight = read_blocks(data, Type[kind])
    assert_same_to_rounding(weight.dequantize(), expected)
    assert_same_to_rounding(kernels.dequantize(kernels.pack(weight)), expected)
    assert torch.equal(data, untouched)


@pytest.mark.parametrize("kind", FLOATS)
def test_floats_are_exact(kind):
    stored, expected = encode(torch.randn(5, 33), kind)
    assert torch.equal(
        read_blocks(torch.from_numpy(stored).view(torch.uint8), kind).dequantize(), expected
    )


@pytest.mark.parametrize("kind", QUANTIZED)
@pytest.mark.parametrize("columns", [256, 4096])
def test_packed_weights_are_within_15_percent_of_the_file_on_either_device(kind, columns):
    data, _ = blocks_and_values(kind, 64, columns)
    weight = read_blocks(data, kind)
    assert kernels.pack(weight).data.numel() <= 1.15 * data.numel()
    with dry_run(90):
        assert pack_on_the_host(weight).data.numel() <= 1.15 * data.numel()


def test_a_matrix_narrower_than_a_slab_is_too():
    data, _ = blocks_and_values("Q4_0", 64, 128)
    assert kernels.pack(read_blocks(data, "Q4_0")).data.numel() <= 1.15 * data.numel()


@pytest.mark.parametrize("kind", QUANTIZED)
def test_a_shard_that_cuts_a_block(kind):
    data, expected = blocks_and_values(kind, 20, 768)
    for start, stop in [(0, 384), (384, 768), (96, 192)]:
        packed = kernels.pack(read_blocks(data, kind).slice_columns(start, stop))
        assert_same_to_rounding(kernels.dequantize(packed), expected[:, start:stop])


@pytest.mark.parametrize("kind", LOSSY)
def test_any_other_type_goes_through_int8(kind):
    data, expected = blocks_and_values(kind, 40, 512)
    weight = read_blocks(data, kind)
    assert weight.scheme == "int8 g128"
    assert (weight.dequantize() - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize(
    ("shape", "kind", "message"),
    [
        ((2, 19), "Q4_0", "no whole number of 18-byte blocks"),
        ((18,), "Q4_0", "must be a uint8 matrix"),
        ((2, 292), "Q8_K", "cannot decode the type Q8_K"),
        ((2, 18), 999, "cannot decode the type 999"),
    ],
)
def test_bad_arguments_are_refused(shape, kind, message):
    with pytest.raises(ValueError, match=message):
        read_blocks(torch.zeros(shape, dtype=torch.uint8), kind)


def test_reading_blocks_needs_neither_gguf_nor_vllm():
    code = """
import sys, torch
sys.modules.update(gguf=None, vllm=None)
from vllm_plugin_lowbit import formats, hf
print(formats.gguf.read_blocks(torch.zeros(2, 144, dtype=torch.uint8), 12).scheme)
"""
    assert (
        subprocess.check_output([sys.executable, "-c", code], text=True) == "int4 g32 asymmetric\n"
    )
