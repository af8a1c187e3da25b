"""AutoRound, ModelOpt and MLX, in the forms that tests/checkpoints lacks."""

from types import SimpleNamespace

import pytest
import torch

from tests.support import writers
from tests.support.reading import read
from vllm_plugin_lowbit.formats import CheckpointError, format_from_config

SHAPE = (64, 256)
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": False}
MLX = {"bits": 4, "group_size": 64}


@pytest.mark.parametrize(
    ("packing", "version"),
    [
        ({"packing_format": "auto_round:auto_gptq"}, 1),
        ({"packing_format": "auto_round:gptqmodel"}, 2),
        ({"backend": "auto_round:gptq:exllamav2", "quant_method": "intel/auto-round"}, 1),
        ({"backend": "auto_round:exllamav2"}, 2),
        ({}, 1),
    ],
)
def test_auto_round_names_its_packings_in_many_ways(packing, version):
    weight = writers.rounded(torch.randn(SHAPE))
    actual = read(AUTO_ROUND | packing, writers.gptq(weight, version), SHAPE)
    assert torch.equal(actual.dequantize(), weight.values)


def test_auto_round_ranks_a_name_over_a_pattern():
    rules = {
        r".*mlp\.gate.*": {"bits": 16, "data_type": "float"},
        "up_proj": {"bits": 8},
        "model.language_model.layers.1.mlp.up_proj": {"bits": 2, "group_size": 64},
    }
    format_ = format_from_config(AUTO_ROUND | {"extra_config": rules})
    expected = {"1.mlp.up_proj": (2, 64), "11.mlp.up_proj": (8, 32), "1.mlp.gate_proj": (4, 32)}
    for layer, settings in expected.items():
        scheme = format_.scheme_for(f"language_model.model.layers.{layer}")
        assert (scheme.bits, scheme.group_size) == settings
    assert format_.lists_as_skipped("model.layers.0.mlp.gate")


def test_modelopt_lists_experts_together_or_no_layers_at_all():
    values, tensors = writers.fp8(torch.randn(256, 384))
    tensors["weight_scale"] = tensors.pop("weight_scale_inv")[:, None, :, None]
    listed = {"model.layers.0.mlp.experts": {"quant_algo": "fp8_pb_wo"}}
    for layers in (None, listed):
        config = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
        actual = read(config, tensors, values.shape, "model.layers.0.mlp.experts.3.up_proj")
        assert torch.equal(actual.dequantize(), values)
    with pytest.raises(CheckpointError, match="up_proj is stored quantized, but neither"):
        read(config, tensors, values.shape)


def test_mlx_names_a_tensor_that_no_setting_explains():
    words = torch.zeros(64, 28, dtype=torch.uint32)
    tensors = {"weight": words, "scales": torch.ones(64, 4), "biases": torch.ones(64, 4)}
    with pytest.raises(CheckpointError, match=r"up_proj.weight has shape \[64, 28\], but a"):
        read(MLX, tensors, SHAPE)


@pytest.mark.parametrize(
    ("family", "stored", "standard"),
    [
        ("mixtral", "a.switch_mlp.up_proj.scales", "a.experts.1.w3.scales"),
        ("gpt_oss", "a.experts.up_proj.bias", "a.experts.1.up_proj.bias"),
        (
            "gemma4",
            "language_model.model.a.experts.switch_glu.up_proj.biases",
            "model.language_model.a.experts.1.up_proj.biases",
        ),
    ],
)
def test_mlx_stacks_experts_under_names_of_its_own(family, stored, standard):
    model, tensor = SimpleNamespace(model_type=family, get_text_config=dict), torch.randn(2, 8, 4)
    tensors = dict(format_from_config(MLX).standardized([(stored, tensor)], model))
    assert torch.equal(tensors[standard], tensor[1])
