import pytest
import torch

from tests.support.weights import SCHEMES, integers
from vllm_plugin_lowbit import QuantizedWeight, kernels

pytestmark = pytest.mark.usefixtures("isa")


def assert_same_values(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("scheme", [name for name in SCHEMES if name != "two-level-table"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(1, 1), (37, 200), (140, 530)])
def test_packing_is_lossless(scheme, dtype, shape):
    weight = SCHEMES[scheme](*shape)
    packed = kernels.pack(weight)
    assert_same_values(kernels.dequantize(packed, dtype), weight.dequantize(dtype))
    ids = torch.randint(shape[0], (2, 5))
    assert_same_values(kernels.embedding(ids, packed, dtype), weight.dequantize(dtype)[ids])


@pytest.mark.parametrize(
    "dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.float16, torch.bfloat16]
)
@pytest.mark.parametrize("with_nan", [True, False])
def test_every_float_code_decodes_to_its_value(dtype, with_nan):
    integer = torch.int8 if dtype.itemsize == 1 else torch.int16
    codes = torch.arange(1 << 8 * dtype.itemsize).to(integer).view(dtype)
    codes = (codes if with_nan else codes[~codes.float().isnan()])[None]
    assert_same_values(kernels.dequantize(kernels.pack(QuantizedWeight(codes))), codes.float())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_outputs_round_as_torch_does(dtype):
    values = torch.randint(-(1 << 31), 1 << 31, (64, 4096)).int()
    values[:32] &= ~0xFFF  # Many ties.
    values = values.view(torch.float32)
    packed = kernels.pack(QuantizedWeight(values))
    assert_same_values(kernels.dequantize(packed, dtype), values.to(dtype))


@pytest.mark.parametrize(
    ("bits", "group", "most"), [(4, 128, 4.3), (4, 32, 4.8), (3, 128, 3.3), (8, None, 8.2)]
)
def test_packed_weights_stay_small(bits, group, most):
    packed = kernels.pack(integers(256, 4096, bits, group))
    assert packed.data.dtype == torch.uint8
    assert 8 * packed.data.numel() / (256 * 4096) < most
