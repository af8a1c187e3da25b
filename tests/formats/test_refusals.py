"""What is damaged or not supported is refused by the name of a tensor, key or file."""

import itertools
import json

import pytest
import torch

from tests.support import writers
from tests.support.reading import read
from tests.support.writers import awq_config, compressed_config, config_group, gptq_config, rounded
from vllm_plugin_lowbit.checkpoint.folder import ModelFolder
from vllm_plugin_lowbit.formats import CheckpointError, StoredMatrix, format_from_config
from vllm_plugin_lowbit.formats.incoming import IncomingMatrix

SHAPE = (32, 96)


def samples():
    weight = rounded(torch.randn(SHAPE), shuffled=True)
    asymmetric = compressed_config(config_group(symmetric=False, actorder="group"))
    return {
        "awq": (awq_config(), writers.awq(weight)),
        "gptq": (gptq_config(desc_act=True), writers.gptq(weight)),
        "compressed": (asymmetric, writers.compressed(weight, False, True)),
    }


EVERY_TENSOR = [(name, suffix) for name, (_, tensors) in samples().items() for suffix in tensors]


@pytest.mark.parametrize(("sample", "suffix"), EVERY_TENSOR)
def test_a_damaged_tensor(sample, suffix):
    config, tensors = samples()[sample]
    good = tensors.pop(suffix)
    damages = {"has shape": good[:-1], "is torch.int16": good.short()}
    if good.is_floating_point():
        damages["holds values that are not finite"] = good.index_fill(0, torch.tensor(1), torch.nan)
    for problem, damaged in damages.items():
        with pytest.raises(CheckpointError, match=rf"mlp\.up_proj\.{suffix} {problem}"):
            read(config, tensors | {suffix: damaged}, SHAPE)
    if suffix != "weight_shape":
        with pytest.raises(CheckpointError, match=rf"mlp\.up_proj\.{suffix} is missing"):
            read(config, tensors, SHAPE)


@pytest.mark.parametrize("sample", ["awq", "gptq", "compressed"])
def test_tensors_may_arrive_in_any_order(sample):
    config, tensors = samples()[sample]
    expected = read(config, tensors, SHAPE).dequantize()
    for order in itertools.permutations(tensors):
        matrix = StoredMatrix("layer", *SHAPE)
        incoming = IncomingMatrix(format_from_config(config), matrix)
        (weight,) = filter(None, [incoming.add(suffix, tensors[suffix]) for suffix in order])
        assert torch.equal(weight.dequantize(), expected)
        assert not matrix.tensors


@pytest.mark.parametrize(
    ("config", "late", "problem"),
    [
        (gptq_config(), "g_idx", "would be left unused"),
        (compressed_config(config_group()), "weight_zero_point", "is not zero"),
    ],
)
def test_a_late_tensor_that_would_change_the_weight(config, late, problem):
    tensors = samples()["gptq" if late == "g_idx" else "compressed"][1]
    incoming = IncomingMatrix(format_from_config(config), StoredMatrix("layer", *SHAPE))
    for suffix in set(tensors) - {late}:
        if suffix != "weight_g_idx":
            incoming.add(suffix, tensors[suffix])
    with pytest.raises(CheckpointError, match=f"layer.{late} {problem}"):
        incoming.add(late, tensors[late])


def test_a_scale_beside_a_16_bit_weight():
    with pytest.raises(CheckpointError, match=r"up_proj.scales would be left unused"):
        read(awq_config(), {"weight": torch.ones(SHAPE), "scales": torch.ones(3, 32)}, SHAPE)


def test_groups_of_unequal_size():
    config, tensors = samples()["gptq"]
    tensors["g_idx"][0] = 7
    with pytest.raises(CheckpointError, match="g_idx does not put 32 columns in each group"):
        read(config, tensors, SHAPE)


def test_a_symmetric_weight_whose_zero_point_is_off_centre():
    weight = rounded(torch.randn(SHAPE), symmetric=True)
    weight.zeros -= 1
    tensors = writers.gptq(weight)
    with pytest.raises(CheckpointError, match=r"qzeros decodes to 7.*checkpoint_format"):
        read(gptq_config(sym=True), tensors, SHAPE)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            {"quant_method": "hqq"},
            "quant_method in config.json is 'hqq', but lowbit reads awq, gptq",
        ),
        (awq_config(version="gemv"), "version .* is 'gemv'"),
        (awq_config(bits=8), "bits .* is 8"),
        (awq_config(0), "group_size .* is 0"),
        ({"quant_method": "gptq"}, "bits .* is missing"),
        (gptq_config(bits=5), "bits .* is 5"),
        (gptq_config(checkpoint_format="marlin"), "checkpoint_format .* is 'marlin'"),
        (compressed_config(config_group(3)), r"group_0\.weights.* is .*3"),
        (compressed_config(config_group(), format="marlin-24"), "format .* is 'marlin-24'"),
        (compressed_config(config_group(), transform_config={"R": 1}), "transform_config"),
        (compressed_config(config_group(), sparsity_config={"format": "2:4"}), "sparsity_config"),
        (compressed_config(config_group(targets=["re:("])), r"pattern '\(' cannot be matched"),
    ],
)
def test_a_config_that_is_not_supported(config, message):
    with pytest.raises(CheckpointError, match=message):
        format_from_config(config).scheme_for("layer")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_separate_config_as_editors_save_it(tmp_path, encoding):
    file = tmp_path / "quant_config.json"
    file.write_text(json.dumps({"w_bit": 4, "q_group_size": 64, "version": "GEMM"}), encoding)
    assert ModelFolder.find(str(tmp_path)).separate_format() == format_from_config(awq_config(64))


@pytest.mark.parametrize("text", ["", "[4]", '{"w_bit": 4,', "version https://git-lfs.example/v1"])
def test_a_damaged_separate_config(tmp_path, text):
    file = tmp_path / "quant_config.json"
    file.write_text(text)
    with pytest.raises(
        CheckpointError, match=r"quant_config.json is (not (a|valid) JSON|a Git LFS)"
    ):
        ModelFolder.find(str(tmp_path)).separate_format()
