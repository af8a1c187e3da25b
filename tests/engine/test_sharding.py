"""Cutting real layer shapes for many ranks, with no engine."""

import functools
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tests.support.weights import SCHEMES, scale_grid
from vllm_plugin_lowbit import QuantizedWeight, kernels
from vllm_plugin_lowbit.formats.base import sliding
from vllm_plugin_lowbit.serving.loading.cuts import ExpertCut, LinearCut

HIDDEN = 7168


def layers(heads):
    """Each kind of layer: its shape, and the dimension that tensor parallel cuts."""
    return {
        "q_b_proj": (heads * 192, 1536, 0),
        "kv_b_proj": (heads * 256, 512, 0),
        "o_proj": (HIDDEN, heads * 128, 1),
        "gate_proj": (18432, HIDDEN, 0),
        "down_proj": (HIDDEN, 18432, 1),
        "shared_gate_proj": (2048, HIDDEN, 0),
        "shared_down_proj": (HIDDEN, 2048, 1),
    }


def block_fp8(rows, columns):
    codes = sliding(torch.randn(rows + columns).to(torch.float8_e4m3fn), rows)
    return QuantizedWeight(codes, scales=(scale_grid(rows, columns, (128, 128), torch.float32),))


def int4_g32(rows, columns):
    codes = sliding(torch.randint(16, (rows + columns,), dtype=torch.uint8), rows)
    return QuantizedWeight(
        codes, 4, scales=(scale_grid(rows, columns, (1, 32), torch.bfloat16),), zero=8
    )


MODELS = {"DeepSeek-V3.2": (128, block_fp8), "Kimi K2": (64, int4_g32)}
multiply = functools.partial(kernels.linear, activations="float")


def cut_linear(whole, dimension, ranks, rank):
    """What one rank gets of a layer whose rows (0) or columns (1) are split."""
    rows, columns = whole.codes.shape
    layer = SimpleNamespace(
        tp_rank=rank,
        output_size=rows,
        input_size=columns,
        output_partition_sizes=[rows if dimension else rows // ranks],
        input_size_per_partition=columns // ranks if dimension else columns,
    )
    return LinearCut(layer, "layer", {}).shares((None,), whole)[None]


def cut_expert(projections, ranks, rank):
    inner, hidden = projections[0].codes.shape
    layer = SimpleNamespace(
        layer_name="experts",
        moe_config=SimpleNamespace(num_experts=1, tp_size=ranks, tp_rank=rank, has_bias=False),
        expert_map_manager=SimpleNamespace(map_global_to_local=lambda expert: expert),
        **{f"ckpt_{name}_proj_name": name for name in ("gate", "up", "down")},
    )
    cut = ExpertCut(layer, hidden, inner // ranks)
    *_, shares = (cut.shares((p,), each) for p, each in zip(cut.parts, projections, strict=True))
    return shares.values()


def assert_adds_up(actual, expected):
    assert (actual - expected).abs().max() <= 1e-5 * expected.abs().max()


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("layer", layers(1))
def test_linear_shards_add_up(model, layer):
    heads, make = MODELS[model]
    *shape, cut = layers(heads)[layer]
    whole, x = make(*shape), torch.randn(2, shape[1])
    expected = multiply(x, kernels.pack(whole))
    for ranks in (8, 16, 32):
        outputs = [
            multiply(inputs, kernels.pack(cut_linear(whole, cut, ranks, rank)))
            for rank, inputs in enumerate(x.chunk(ranks, 1) if cut else [x] * ranks)
        ]
        assert_adds_up(sum(outputs) if cut else torch.cat(outputs, 1), expected)


def assert_expert_adds_up(make, inner, hidden, splits):
    projections, x = (
        [make(inner, hidden), make(inner, hidden), make(hidden, inner)],
        torch.randn(2, hidden),
    )

    def run(parts):
        stacks = [kernels.stack([kernels.pack(part)]) for part in parts]
        return kernels.moe(
            x, *stacks, torch.ones(2, 1), torch.zeros(2, 1).long(), activations="float"
        )

    expected = run(projections)
    for ranks in splits:
        outputs = (run(cut_expert(projections, ranks, rank)) for rank in range(ranks))
        assert_adds_up(sum(outputs), expected)


@pytest.mark.parametrize("model", MODELS)
def test_expert_shards_add_up(model):
    assert_expert_adds_up(MODELS[model][1], 2048, HIDDEN, (8, 16, 32))


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(("inner", "ranks"), [(384, 2), (640, 8)])
def test_experts_cut_through_groups_and_blocks(scheme, inner, ranks):
    assert_expert_adds_up(SCHEMES[scheme], inner, 64, [ranks])


def test_parts_of_a_fused_layer_keep_their_own_static_scales():
    parts = [replace(SCHEMES["e4m3-block"](rows, 64), input_scale=rows / 100) for rows in (192, 64)]
    halves = [cut_linear(part, 0, 2, 1) for part in parts]
    assert [half.input_scale for half in halves] == [1.92, 0.64]
    with pytest.raises(ValueError, match="differ"):
        QuantizedWeight.concat(halves)
