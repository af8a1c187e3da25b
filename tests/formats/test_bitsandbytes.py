import pytest
import torch

from tests.support.bitsandbytes_files import CONFIG, four_bits
from tests.support.reading import read
from vllm_plugin_lowbit import kernels
from vllm_plugin_lowbit.formats import CheckpointError, format_from_config


def read_stored(tensors, shape):
    """Twice standardized, as in a model with two levels."""
    format_, named = format_from_config(CONFIG), [(f"up.{k}", v) for k, v in tensors.items()]
    standard = format_.standardized(format_.standardized(named, None), None)
    return read(CONFIG, {name.removeprefix("up."): each for name, each in standard}, shape)


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((300, 128), {}),
        ((32, 128), {"nested": False, "storage": torch.bfloat16}),
        ((32, 256), {"kind": "fp4", "block": 128, "storage": torch.float32}),
        ((37, 96), {"kind": "fp4", "nested": False}),  # Blocks run on into the next row.
        ((24, 64), {"block": 256}),
    ],
)
def test_the_values_are_those_of_bitsandbytes(shape, settings):
    values, tensors = four_bits(torch.randn(shape), **settings)
    for order in (tensors, dict(reversed(tensors.items()))):
        packed = kernels.pack(read_stored(order, shape))
        torch.testing.assert_close(kernels.dequantize(packed), values, rtol=2e-7, atol=0)


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("tokens", [1, 40])
def test_products_read_four_bits_a_weight(kind, tokens):
    values, tensors = four_bits(torch.randn(48, 1024), kind)
    packed, x = kernels.pack(read_stored(tensors, values.shape)), torch.randn(tokens, 1024)
    assert 8 * packed.data.numel() / values.numel() < 4.6
    assert (kernels.linear(x, packed) - x @ values.T).norm() < 1e-6 * (x @ values.T).norm()


def test_a_missing_or_damaged_tensor_is_named():
    _, tensors = four_bits(torch.randn(300, 128))
    for suffix, good in tensors.items():
        name = r"up\." + suffix.removesuffix("nf4")
        with pytest.raises(CheckpointError, match=f"{name}.? is missing"):
            read_stored({key: tensors[key] for key in tensors.keys() - {suffix}}, (300, 128))
        with pytest.raises(CheckpointError, match=f"{name}(nf4)? (has|does not)"):
            read_stored(tensors | {suffix: good[:-1]}, (300, 128))


def test_a_weight_of_the_same_size_but_another_shape():
    with pytest.raises(CheckpointError, match=r"but a \[128, 64\] weight"):
        read_stored(four_bits(torch.randn(64, 128))[1], (128, 64))


def test_another_table_than_the_one_named():
    _, tensors = four_bits(torch.randn(32, 64))
    tensors["weight.quant_map"] = torch.linspace(-1, 1, 16)
    with pytest.raises(CheckpointError, match="quant_map does not hold the values of nf4"):
        read_stored(tensors, (32, 64))
