from dataclasses import replace

import pytest
import torch

from tests.gpu.checks import TRITON, assert_within_rounding
from tests.support.experts import INT4_SHAPES, assert_dequantizes_int4
from tests.support.weights import GPU_SCHEMES, floats, integers
from vllm_plugin_lowbit import QuantizedWeight, kernels
from vllm_plugin_lowbit.kernels.dense import fused_linear
from vllm_plugin_lowbit.kernels.gpu import int4, packing
from vllm_plugin_lowbit.kernels.gpu.reference import read_panel
from vllm_plugin_lowbit.kernels.packed import join
from vllm_plugin_lowbit.weight import Codebook, Grid


def assert_same_values(actual, expected):
    """Up to the order in which fp32 multiplies two levels and adds a minimum."""
    torch.testing.assert_close(actual.cpu().float(), expected, rtol=3e-7, atol=2e-7)


@pytest.mark.parametrize("scheme", GPU_SCHEMES)
@pytest.mark.parametrize("left", [40, 128])
def test_a_cut_weight_keeps_every_value(scheme, left, device):
    weight = GPU_SCHEMES[scheme](150, 400).slice_rows(100, 141).slice_columns(left, 333)
    packed, expected = kernels.pack(weight, device), weight.dequantize()
    assert_same_values(kernels.dequantize(packed), expected)
    panels = [read_panel(*packed, panel) for panel in range(packed.layout.padded_rows // 32)]
    rows, values = (torch.cat(parts) for parts in zip(*panels, strict=True))
    assert rows.tolist() == list(range(41))
    assert_same_values(values, expected)


@pytest.mark.parametrize("scheme", ["int4-g64-act-order", "int6", "e4m3-block", "bf16"])
def test_embedding(scheme, device):
    weight, ids = GPU_SCHEMES[scheme](70, 200), torch.randint(70, (2, 19))
    packed = kernels.pack(weight, device)
    rows = kernels.embedding(ids.to(device), packed, torch.float16)
    assert torch.equal(rows.cpu(), weight.dequantize(torch.float16)[ids])
    assert kernels.embedding(ids[:0].to(device), packed).shape == (0, 19, 200)


def test_an_id_outside_the_embedding_gives_nans(device):
    packed = kernels.pack(integers(20, 64), device)
    rows = kernels.embedding(torch.tensor([-1, 19, 20, 1 << 40], device=device), packed)
    assert rows.isnan().sum(1).tolist() == [64, 0, 64, 64]


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("with_nans", [True, False])
def test_all_256_codes(dtype, with_nans, device):
    codes = torch.arange(256, dtype=torch.uint8).view(dtype)
    codes = codes if with_nans else codes.view(torch.uint8)[~codes.float().isnan()].view(dtype)
    weight = QuantizedWeight(codes[None], scales=(Grid(torch.tensor([[0.3]]), 1, 256),))
    values = kernels.dequantize(kernels.pack(weight, device)).cpu()
    torch.testing.assert_close(values, weight.dequantize(), rtol=0, atol=0, equal_nan=True)


def test_every_exponent_scale(device):
    scales = torch.arange(255, dtype=torch.uint8).view(torch.float8_e8m0fnu)[None]
    weight = QuantizedWeight(torch.ones(1, 255 * 16).half(), scales=(Grid(scales, 1, 16),))
    assert torch.equal(kernels.dequantize(kernels.pack(weight, device)).cpu(), weight.dequantize())


@pytest.mark.usefixtures("_with_library")
@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_cuda_repack_writes_what_torch_does(is_transposed, device, monkeypatch):
    weight = integers(75, 700).slice_columns(16, 650)
    if is_transposed:  # As AWQ and GPTQ store it.
        weight = replace(weight, codes=weight.codes.T.contiguous().T)
    assert packing.repack_works(device)
    by_cuda = kernels.pack(weight, device)
    monkeypatch.setattr(packing, "repack_works", lambda device: False)
    assert torch.equal(by_cuda.data, kernels.pack(weight, device).data)


@pytest.mark.usefixtures("_with_library")
@pytest.mark.parametrize(
    "scheme", ["int4", "int4-g128-symmetric", "int4-g128-minimums", "int4-two-levels"]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_cuda_dequantization(scheme, dtype, device):
    weight = GPU_SCHEMES[scheme](45, 256)
    values = int4.packed_columns(
        *kernels.pack(weight, device), dtype, range(weight.out_features)
    ).cpu()
    expected = weight.dequantize()
    assert ((values - expected).abs() <= torch.finfo(dtype).eps / 2 * expected.abs() + 3e-7).all()


@pytest.mark.usefixtures("_either_install")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["zeros", "no zeros", "signed"])
def test_dequant_int4(dtype, kind, device):
    for shape in INT4_SHAPES:
        assert_dequantizes_int4(dtype, kind, *shape, device)


@pytest.mark.usefixtures("_either_install")
@pytest.mark.parametrize(
    ("index", "spoil"),
    [
        (0, torch.Tensor.int),
        (1, lambda scales: scales[:, :1]),
        (1, lambda scales: scales.new_ones(2, 4, 3)),
        (2, torch.Tensor.int),
        (2, lambda zeros: zeros.repeat(1, 2, 1)),
        (3, lambda signed: True),
    ],
)
def test_dequant_int4_refuses_arguments_that_do_not_fit(index, spoil, device):
    codes = torch.zeros(2, 4, 8, dtype=torch.uint8, device=device)
    arguments = [codes, torch.ones(2, 4, 2, device=device), codes[:, :2, :2], False]
    arguments[index] = spoil(arguments[index])
    with pytest.raises(RuntimeError):
        kernels.dequant_int4(*arguments)


def test_parts_that_agree_are_joined(device):
    def blocks(rows):
        return floats(rows, 256, torch.float8_e4m3fn, (128, 128))

    def static(input_scale):
        return replace(GPU_SCHEMES["e4m3-tensor"](32, 256), input_scale=input_scale)

    runs = [
        [integers(32, 256), integers(64, 256), integers(20, 256)],
        [integers(32, 256)],
        [integers(32, 256, shuffled=True)],
        [integers(32, 256, shuffled=True)],
        [blocks(256).slice_rows(192, 256), blocks(128), blocks(64)],
        [blocks(128)],
        [blocks(128).slice_rows(64, 128)],
        [static(0.5), static(0.5)],
        [static(0.25)],
    ]
    weights = [weight for run in runs for weight in run]
    parts = join([kernels.pack(weight, device) for weight in weights])
    assert [part.out_features for part in parts] == [sum(w.out_features for w in r) for r in runs]
    dense = torch.cat([weight.dequantize() for weight in weights])
    assert torch.equal(torch.cat([kernels.dequantize(part) for part in parts]).cpu(), dense)
    x, bias = torch.randn(3, 256).half(), torch.randn(len(dense)).half()
    out = fused_linear(x.to(device), parts, bias.to(device), "float")
    assert_within_rounding(out, x, QuantizedWeight(dense), bias, TRITON)


def test_a_weight_on_the_gpu_is_packed_there(device):
    weight = integers(20, 64, shuffled=True)
    packed = kernels.pack(weight.to(device))
    assert packed.data.device == device
    assert torch.equal(kernels.dequantize(packed), weight.to(device).dequantize())


def test_vectors_without_signs_and_of_more_than_a_byte_and_a_half(device):
    book = Codebook(torch.randint(16, (6561, 8), dtype=torch.uint8))
    indices = torch.randint(6561, (40, 48))
    values, places = tuple(map(float, range(-8, 8))), Grid(indices.short(), 1, 8)
    weight = QuantizedWeight(
        book.entries[indices].flatten(1), 4, values, codebook=book, indices=places
    )
    packed = kernels.pack(weight, device)
    assert packed.layout.index_bits == 13
    assert torch.equal(kernels.dequantize(packed).cpu(), weight.dequantize())
    assert kernels.self_check(packed, torch.float16)
