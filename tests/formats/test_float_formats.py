import pytest
import torch

from tests.support import writers
from tests.support.reading import read
from tests.support.writers import compressed_config, config_group, fp8_config
from vllm_plugin_lowbit import kernels
from vllm_plugin_lowbit.formats import CheckpointError, format_from_config

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def compressed_fp8(strategy, static=False, **extra):
    group = config_group(8, type="float", strategy=strategy, **extra)
    return compressed_config(
        group | {"input_activations": {"dynamic": not static}}, format="float-quantized"
    )


def compressed_fp4(strategy, group):
    return compressed_config(config_group(4, group, type="float", strategy=strategy))


@pytest.mark.parametrize("shape", [(576, 256), (256, 192), (256, 256), (5, 7)])
@pytest.mark.parametrize("dtype", [E4M3, E5M2])
@pytest.mark.parametrize("block", [(128, 128), (64, 32)])
def test_blocks_may_be_ragged(shape, dtype, block):
    values, tensors = writers.fp8(torch.randn(shape), block, dtype)
    assert torch.equal(read(fp8_config(block), tensors, shape).dequantize(), values)
    tensors["weight_scale"] = tensors.pop("weight_scale_inv")
    for config in (fp8_config(block), compressed_fp8("block", block_structure=block)):
        assert torch.equal(read(config, tensors, shape).dequantize(), values)


@pytest.mark.parametrize("tokens", [1, 3, 4, 129])
def test_a_square_weight_is_not_transposed(tokens):
    values, tensors = writers.fp8(torch.randn(256, 256))
    x = torch.randn(256, tokens).T
    out = kernels.linear(x, kernels.pack(read(fp8_config(), tensors, (256, 256))))
    torch.testing.assert_close(out, x @ values.T, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("strategy", "stored"),
    [("tensor", ()), ("tensor", (1,)), ("channel", (6,)), ("channel", (6, 1))],
)
def test_a_scale_per_tensor_or_channel(strategy, stored):
    codes, scales = torch.randn(6, 40).to(E4M3), torch.rand(stored).bfloat16()
    tensors = {"weight": codes, "weight_scale": scales, "input_scale": torch.tensor([0.25])}
    for config in (fp8_config(None, activation_scheme="static"), compressed_fp8(strategy, True)):
        weight = read(config, tensors, (6, 40))
        assert torch.equal(weight.dequantize(), codes.float() * scales.reshape(-1, 1))
        assert weight.input_scale == 0.25


@pytest.mark.parametrize(
    ("stored", "values"),
    [
        (torch.tensor([0.3, 0.7]), [0.3, 0.7]),
        (torch.tensor([0, 130], dtype=torch.uint8), [2.0**-127, 8]),
        (torch.tensor([0.25, 4]).to(torch.float8_e8m0fnu), [0.25, 4]),
    ],
)
@pytest.mark.parametrize("scale_fmt", [None, "ue8m0"])
def test_every_code_times_a_scale_is_exact(stored, values, scale_fmt):
    codes = (
        torch.arange(256).byte().view(E4M3).repeat(2, 1).view(2, 2, 128).transpose(0, 1).flatten(1)
    )
    tensors = {"weight": codes, "weight_scale_inv": stored[None]}
    packed = kernels.pack(read(fp8_config(scale_fmt=scale_fmt), tensors, (2, 256)))
    expected = codes.float() * torch.tensor(values).repeat_interleave(128)
    torch.testing.assert_close(kernels.dequantize(packed), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("nvidia", [True, False])
def test_fp4(nvidia):
    codes, group = torch.randint(16, (5, 96), dtype=torch.uint8), 16 if nvidia else 32
    sign, exponent, mantissa = codes >> 3, (codes >> 1 & 3).float(), codes & 1
    values = torch.where(exponent == 0, mantissa / 2, 2 ** (exponent - 1) * (1 + mantissa / 2))
    scales = torch.randint(100, 126, (5, 96 // group), dtype=torch.uint8)
    tensors = {"weight_packed": codes[:, 0::2] | codes[:, 1::2] << 4, "weight_scale": scales}
    factors = 2 ** (scales.float() - 127)
    if nvidia:
        tensors |= {"weight_scale": scales.view(E4M3), "weight_global_scale": torch.tensor([700.0])}
        factors = scales.view(E4M3).float() / 700
    weight = read(compressed_fp4("tensor_group" if nvidia else "group", group), tensors, (5, 96))
    expected = (1 - 2.0 * sign) * values * factors.repeat_interleave(group, 1)
    torch.testing.assert_close(weight.dequantize(), expected, rtol=3e-7, atol=0)


@pytest.mark.parametrize(
    ("config", "change", "message"),
    [
        (
            fp8_config(),
            {"weight_scale_inv": torch.ones(4, 2)},
            r"has shape \[4, 2\], but a \[576, 256\] weight in 128x128 blocks needs \[5, 2\]",
        ),
        (fp8_config(), {"weight_scale_inv": torch.ones(2, 5)}, r"has shape \[2, 5\]"),
        (fp8_config((64, 64)), {}, "in 64x64 blocks needs"),
        (fp8_config(None), {}, "with a scale per channel needs"),
        (fp8_config(), {"weight_scale_inv": torch.full((5, 2), 255).byte()}, "not finite"),
        (fp8_config(), {"weight_scale": torch.ones(5, 2)}, "left unused"),
        (fp8_config(), {"weight": torch.ones(576, 256)}, "weight_scale_inv would be left unused"),
        (fp8_config(), {"weight": torch.ones(576, 256).char()}, "weight is torch.int8"),
        (fp8_config(activation_scheme="static"), {}, "input_scale is missing"),
        (fp8_config(activation_scheme="static"), {"input_scale": torch.zeros(1)}, "positive"),
        (fp8_config((128, 0)), {}, r"weight_block_size\.1 .* is 0"),
        (compressed_fp8("block"), {}, "needs a block_structure"),
    ],
)
def test_refusals(config, change, message):
    with pytest.raises(CheckpointError, match=message):
        read(config, writers.fp8(torch.randn(576, 256))[1] | change, (576, 256))


@pytest.mark.parametrize(
    "config",
    [
        writers.awq_config(),
        writers.gptq_config(3, -1, sym=True, desc_act=True),
        compressed_config(config_group(8, 128)),
        fp8_config(),
        fp8_config(None, activation_scheme="static"),
        compressed_fp8("channel"),
        compressed_fp4("tensor_group", 16),
        compressed_fp4("group", 32),
    ],
)
def test_dummy_weights_keep_activations_near_one(config):
    weight = format_from_config(config).scheme_for("layer").dummy(200, 576)
    assert 0.5 < kernels.linear(torch.randn(8, 576), kernels.pack(weight)).std() < 2
