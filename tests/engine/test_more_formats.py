"""AutoRound, ModelOpt's mixed precision, MLX and bitsandbytes, wherever a model is loaded."""

import shutil

import pytest

from tests.support.bitsandbytes_files import NF4
from tests.support.engine import assert_agrees, in_fork, load_model
from tests.support.loading import assert_loads
from tests.support.models import edit_config, is_projection, write_model
from tests.support.references import reference_checkpoint


def test_mixed_precision_from_a_config_in_a_file_of_its_own(tmp_path):
    original, reference = reference_checkpoint("modelopt-mixed-blocks")
    folder = shutil.copytree(original, tmp_path / "model")
    edit_config(folder, quantization_config=None)
    assert_loads(folder, reference)
    assert_agrees(folder, reference, "exact", quantization=None)


def test_bitsandbytes_experts_and_their_gates(tmp_path):
    sizes = {"num_experts": 4, "moe_intermediate_size": 96, "shared_expert_intermediate_size": 64}
    reference = write_model(
        tmp_path, "qwen2_moe", NF4, lambda name: is_projection(name) or "gate" in name, **sizes
    )
    assert_loads(tmp_path, reference)
    assert_agrees(tmp_path, reference, "exact", quantization=None)


def made_up_schemes(folder):
    layers = load_model(folder, load_format="dummy").model.layers
    return [
        next(iter(layer.quant_method.loader.schemes))
        for layer in (layers[0].mlp.down_proj, layers[1].self_attn.o_proj)
    ]


@pytest.mark.parametrize(
    ("name", "schemes"),
    [
        ("auto-round-gptq", ["int5 g64", "bf16"]),
        ("modelopt-mixed-blocks", ["fp8-e4m3 per block", "bf16"]),
        ("mlx-deepseek", ["int4 per channel asymmetric"] * 2),
    ],
)
def test_dummy_weights_follow_each_layers_settings(name, schemes):
    assert in_fork(made_up_schemes, reference_checkpoint(name)[0]) == schemes
