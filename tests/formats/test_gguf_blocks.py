import subprocess
import sys
from dataclasses import replace
from itertools import product

import gguf
import pytest
import torch

from tests.support.gguf_files import Type, decode, encode, random_blocks
from tests.without_gpu.dry_run import dry_run, pack_on_the_host
from vllm_plugin_lowbit import kernels
from vllm_plugin_lowbit.formats.gguf import blocks, read_blocks
from vllm_plugin_lowbit.formats.gguf.blocks import TYPES
from vllm_plugin_lowbit.kernels.packed import join, prepare

FLOATS = ["F32", "F16", "BF16"]
QUANTIZED = [kind for kind in TYPES if kind not in FLOATS]


def blocks_and_values(kind, rows, columns):
    data = random_blocks(kind, rows, columns)
    return torch.from_numpy(data), torch.from_numpy(decode(data, kind))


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


def test_q1_0_and_q2_0_as_llama_cpps_quantizer_wrote_them():
    """Q1_0 keeps a row's signs and its mean size, and Q2_0 rounds to a block's largest value."""
    row = (torch.arange(128) * 37 % 101 - 50) / 64
    largest = row.view(2, 64).abs().amax(1).repeat_interleave(64)
    steps = (row.abs() >= largest / 2) * row.sign()
    written = {
        "Q1_0": "4e36a4a52d6d69494b5b5ad2d29696b4b4a5",
        "Q2_0": "403a14491649924592659164912459244916403a49164992459264916451245924491649",
    }
    meant = {"Q1_0": (row >= 0).mul(2).sub(1) * row.abs().mean().half(), "Q2_0": steps * largest}
    for kind, text in written.items():
        data = torch.tensor([list(bytes.fromhex(text))], dtype=torch.uint8)
        assert torch.equal(read_blocks(data, kind).dequantize()[0], meant[kind].float())


@pytest.mark.parametrize("kind", FLOATS)
def test_floats_are_exact(kind):
    stored, expected = encode(torch.randn(5, 33), kind)
    assert torch.equal(
        read_blocks(torch.from_numpy(stored).view(torch.uint8), kind).dequantize(), expected
    )


@pytest.mark.parametrize("kind", QUANTIZED)
@pytest.mark.parametrize("columns", [256, 4096])
def test_packed_weights_are_within_15_percent_of_the_file_on_either_device(kind, columns):
    # Beside so few bits, a float for each row and a header show in a matrix smaller than a model's.
    is_tiny = kind.startswith(("Q1", "IQ1", "IQ2", "TQ1"))
    data, _ = blocks_and_values(kind, *(768, max(columns, 768)) if is_tiny else (64, columns))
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
    for unpack, (start, stop) in product(
        (True, False), [(0, 384), (384, 768), (96, 192), (3, 259)]
    ):
        share = read_blocks(data[1:], kind, unpack=unpack).slice_columns(start, stop)
        packed = kernels.pack(share.slice_rows(1, 19))
        assert_same_to_rounding(kernels.dequantize(packed), expected[2:, start:stop])


@pytest.mark.parametrize("kind", QUANTIZED)
def test_a_matrix_that_is_read_in_pieces_and_packed_in_place_has_the_same_bytes(kind, monkeypatch):
    data, _ = blocks_and_values(kind, 48, 512)
    expected = kernels.pack(read_blocks(data, kind))
    monkeypatch.setattr(blocks, "BYTES_PER_PIECE", 999)
    assert torch.equal(kernels.pack(read_blocks(data, kind)).data, expected.data)
    parts = [read_blocks(rows, kind, unpack=False) for rows in data.split([32, 16])]
    (joined,) = join([prepare(part, data.device) for part in parts])
    assert torch.equal(joined.data, expected.data)


def test_every_type_that_the_gguf_package_decodes_is_read():
    assert {kind.name for kind in gguf.quants._type_traits} <= TYPES.keys()
    assert all(Type[name] == kind.number for name, kind in TYPES.items())


@pytest.mark.parametrize("kind", ["IQ1_S", "IQ2_XS", "IQ3_S", "TQ1_0"])
def test_vectors_give_the_bits_of_their_plain_codes_and_pass_gradients(kind):
    data, values = blocks_and_values(kind, 70, 512)
    weight, x = read_blocks(data, kind), torch.randn(40, 512, requires_grad=True)
    packed, plain = map(kernels.pack, (weight, replace(weight, codebook=None, indices=None)))
    assert len(packed.data) < len(plain.data)
    for tokens in (1, 5, 40):
        assert torch.equal(kernels.linear(x[:tokens], packed), kernels.linear(x[:tokens], plain))
    kernels.linear(x, packed).sum().backward()
    torch.testing.assert_close(x.grad[0], values.sum(0), rtol=0, atol=1e-5 * values.abs().max())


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
