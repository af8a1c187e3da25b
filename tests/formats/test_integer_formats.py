import pytest
import torch

from tests.support import writers
from tests.support.reading import read
from tests.support.writers import awq_config, compressed_config, config_group, gptq_config, rounded
from vllm_plugin_lowbit.formats import format_from_config

SHAPE = (64, 224)


def assert_reads(config, tensors, weight, **options):
    actual = read(config, tensors, weight.codes.shape, **options)
    assert torch.equal(actual.dequantize(), weight.values)
    assert actual.scales[0].values.dtype == weight.scales.dtype


def every_zero_point(bits):
    weight = rounded(torch.randn(32, 512), bits)
    weight.zeros = torch.randperm(weight.zeros.numel()).view(weight.zeros.shape) % (1 << bits)
    return weight


@pytest.mark.parametrize("group", [8, 32, 48, 128, 4096, -1])
@pytest.mark.parametrize("zero_point", [True, False])
def test_awq(group, zero_point):
    weight = rounded(torch.randn(SHAPE), 4, group, symmetric=not zero_point)
    assert_reads(awq_config(group, zero_point=zero_point), writers.awq(weight, zero_point), weight)


def test_awq_with_every_zero_point():
    weight = every_zero_point(4)
    assert_reads(awq_config(), writers.awq(weight), weight)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("group", [32, 128, -1])
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("act_order", [True, False])
def test_gptq(bits, group, symmetric, act_order):
    weight = rounded(torch.randn(SHAPE), bits, group, symmetric, act_order)
    config = gptq_config(bits, group, sym=symmetric, desc_act=act_order)
    assert_reads(config, writers.gptq(weight), weight)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptq_v1_and_v2_agree_on_every_zero_point(bits):
    weight = every_zero_point(bits)
    assert_reads(gptq_config(bits), writers.gptq(weight, 1), weight)
    assert_reads(gptq_config(bits, checkpoint_format="gptq_v2"), writers.gptq(weight, 2), weight)


@pytest.mark.parametrize(("bits", "ones"), [(2, 0x55555555), (4, 0x11111111), (8, 0x01010101)])
def test_gptqmodel_borrows_from_the_next_zero_point(bits, ones):
    weight = every_zero_point(bits)
    tensors = writers.gptq(weight, 2)
    tensors["qzeros"] -= ones
    assert_reads(gptq_config(bits, meta={"quantizer": ["gptqmodel:7.7.0"]}), tensors, weight)


def test_gptq_follows_a_stored_order_whatever_the_config_says():
    weight = rounded(torch.randn(SHAPE), shuffled=True)
    assert_reads(gptq_config(desc_act=False), writers.gptq(weight), weight)


def test_gptq_dynamic_rules():
    config = gptq_config(dynamic={r"-:.*\.o_proj": {}, r"+:.*\.1\.": {"bits": 8, "group_size": 64}})
    for layer, bits, group in [(0, 4, 32), (1, 8, 64)]:
        weight = rounded(torch.randn(SHAPE), bits, group)
        assert_reads(config, writers.gptq(weight), weight, name=f"model.layers.{layer}.mlp.up_proj")
    assert format_from_config(config).lists_as_skipped("model.layers.1.self_attn.o_proj")


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("group", [32, 128, -1])
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("act_order", [True, False])
def test_compressed_tensors(bits, group, symmetric, act_order):
    weight = rounded(torch.randn(37, 203), bits, group, symmetric, act_order, torch.bfloat16)
    order = "group" if act_order else "static"
    config = compressed_config(config_group(bits, group, symmetric=symmetric, actorder=order))
    assert_reads(config, writers.compressed(weight, symmetric, act_order), weight)


def test_compressed_tensors_from_older_releases():
    weight = rounded(torch.randn(SHAPE))
    tensors = writers.compressed(weight) | {
        "weight_zero_point": (weight.zeros - 8).to(torch.int8),
        "weight_g_idx": torch.full(SHAPE[1:], -1, dtype=torch.int32),
    }
    assert_reads(compressed_config(config_group(symmetric=False)), tensors, weight)


@pytest.mark.parametrize(
    ("name", "bits", "group"),
    [("layers.0.q_proj", 4, 32), ("layers.0.down_proj", 8, -1), ("layers.1.down_proj", 4, 64)],
)
def test_a_name_outranks_a_pattern_and_a_pattern_a_class(name, bits, group):
    config = compressed_config(
        config_group(4, 32),
        config_group(8, -1, ["re:.*down_proj$"]),
        config_group(4, 64, ["layers.1.down_proj"]),
    )
    weight = rounded(torch.randn(SHAPE), bits, group, symmetric=True)
    assert_reads(config, writers.compressed(weight), weight, name=name)


def test_a_skip_list_matches_whole_parts_of_names():
    format_ = format_from_config(awq_config(modules_to_not_convert=["mlp.gate"]))
    assert format_.lists_as_skipped("model.layers.0.mlp.gate")
    assert not format_.lists_as_skipped("model.layers.0.mlp.gate_up_proj")


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("version", [1, 2])
def test_symmetric_gptq_under_the_label_of_either_version(bits, version):
    weight = rounded(torch.randn(SHAPE), bits, symmetric=True)
    for label in ({}, {"format": "gptq_v2"}, {"meta": {"quantizer": ["gptqmodel:7.7.0"]}}):
        assert_reads(gptq_config(bits, sym=True, **label), writers.gptq(weight, version), weight)
