"""Which weights vLLM's own kernels get, that they get every bit, and what happens if they fail."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tests.rehearsal.cuda_platform import CAPABILITY
from tests.rehearsal.layers import kernels_and_failures, kernels_of
from tests.rehearsal.test_families import FP8_EXPERTS, MARLIN, MARLIN_EXPERTS
from tests.support import writers
from tests.support.engine import in_fork, model_context
from tests.support.families import EXPERTS
from tests.support.models import AWQ, BLOCK_FP8, GPTQ, write_model
from tests.support.weights import GPU_SCHEMES, floats, integers, scale_grid
from vllm_plugin_lowbit.serving.gpu.plain import plain_blocks, plain_integers
from vllm_plugin_lowbit.weight import Grid

MACHETE = "vLLM's Machete"
OUR_DENSE, OUR_EXPERTS = "CUDA W4A16", "CUDA grouped W4A16"
ROWS, COLUMNS = 128, 256


def symmetric(bits=4, group=128, **options):
    return replace(integers(ROWS, COLUMNS, bits, group, zeros=False, **options), zero=1 << bits - 1)


HANDED_OVER = {
    "zero points": lambda: integers(ROWS, COLUMNS, group=128),
    "symmetric": symmetric,
    "int8": lambda: symmetric(bits=8),
    "Q4_0": lambda: symmetric(group=32),
    "one scale a row": lambda: symmetric(group=COLUMNS),
    "a group that is cut": lambda: integers(ROWS, 512, group=128).slice_columns(64, 320),
    "act-order": lambda: integers(ROWS, COLUMNS, group=64, shuffled=True),
    "a share of act-order": lambda: integers(ROWS, 512, shuffled=True).slice_columns(256, 512),
}


def read_back(codes, scales, zeros, kind):
    """With vLLM's helpers, from its layout before repacking."""
    from vllm.model_executor.layers.quantization.utils import quant_utils

    unpack, group = quant_utils.unpack_quantized_values_into_int32, codes.shape[1] * 32
    group //= kind.size_bits * scales.shape[1]
    zeros = kind.bias if zeros is None else unpack(zeros, kind, 0).repeat_interleave(group, 1)
    return (unpack(codes, kind, 1) - zeros) * scales.float().repeat_interleave(group, 1)


def check_dense_layouts(folder):
    from vllm_plugin_lowbit.serving.gpu.linear import candidates, hand_over_linear

    cpu, chosen = torch.device("cpu"), {}
    with model_context(folder):
        for name, make in HANDED_OVER.items():
            weight = make()
            parts = [plain_integers(weight, torch.float16)] * 2
            assert torch.equal(parts[0].weight().dequantize(), weight.dequantize()), name
            layer = next(candidates(parts, cpu))
            layer.lay_out()
            zeros, kind = getattr(layer, "zeros", None), layer.kernel.config.weight_type
            values = read_back(layer.codes.data, layer.scales.data, zeros, kind)
            inputs = slice(None) if layer.order is None else layer.order
            assert torch.equal(values, weight.dequantize().repeat(2, 1)[:, inputs]), name
            (chosen[name],) = (each.name for each in hand_over_linear(parts, cpu))
    return chosen


def test_a_linear_layer_reads_back_whole_and_machete_gets_no_zero_points(tmp_path):
    write_model(tmp_path)
    chosen = in_fork(check_dense_layouts, tmp_path)
    on_machete = {"symmetric", "int8", "one scale a row"} if CAPABILITY == 90 else set()
    assert chosen == {name: MACHETE if name in on_machete else MARLIN for name in HANDED_OVER}


def check_expert_layouts():
    from vllm_plugin_lowbit.serving.gpu.experts import BlockExperts, MarlinExperts
    from vllm_plugin_lowbit.serving.gpu.linear import code_type

    moe, cpu = SimpleNamespace(in_dtype=None, activation=None), torch.device("cpu")

    def values(weights):
        gates_and_ups = [torch.cat([w.dequantize() for w in each[:2]]) for each in weights]
        return torch.stack(gates_and_ups), torch.stack([each[2].dequantize() for each in weights])

    for make in (symmetric, HANDED_OVER["zero points"], HANDED_OVER["int8"]):
        weights = [[make() for _ in range(3)] for _ in range(2)]
        parts = [[plain_integers(each, torch.float16) for each in expert] for expert in weights]
        layer = MarlinExperts(dict(enumerate(parts)), moe, None, cpu)
        tensors, kind = layer.laid_out(), code_type(layer.bits, layer.has_zeros)
        for at, expected in enumerate(values(weights)):
            codes, scales, zeros = (*tensors[at::2], [None] * 2)[:3]
            found = [read_back(*each, kind) for each in zip(codes, scales, zeros, strict=True)]
            assert torch.equal(torch.stack(found), expected)
    weights = [[GPU_SCHEMES["e4m3-block"](ROWS, COLUMNS) for _ in range(3)] for _ in range(2)]
    parts = [list(map(plain_blocks, expert)) for expert in weights]
    layer = BlockExperts(dict(enumerate(parts)), moe, None, cpu)
    layer.load()
    pairs = (layer.w1, layer.scales.w1_scale), (layer.w2, layer.scales.w2_scale)
    for (codes, scales), expected in zip(pairs, values(weights), strict=True):
        spread = scales.repeat_interleave(128, 1).repeat_interleave(128, 2)
        assert torch.equal(codes.float() * spread, expected)


def test_experts_read_back_whole():
    in_fork(check_expert_layouts)


def test_what_would_lose_a_bit_is_not_handed_over():
    weight = integers(ROWS, COLUMNS)
    high_zeros = Grid(weight.zero.values + 1, 1, 32)
    for kept, dtype in (
        (weight, torch.bfloat16),  # Its scales are fp16.
        (replace(weight, scales=(scale_grid(ROWS, COLUMNS, (1, 32), torch.float32),)), torch.half),
        (replace(weight, zero=high_zeros), torch.half),
        (replace(weight, minimums=weight.scales), torch.half),
        (replace(weight, scales=weight.scales * 2), torch.half),
        (weight.slice_columns(8, 136), torch.half),
        (integers(ROWS, COLUMNS, group=16), torch.half),
        (integers(ROWS, COLUMNS, bits=8), torch.half),  # Marlin has no zero points in 8 bits.
        (integers(ROWS, COLUMNS, bits=3), torch.half),
        (GPU_SCHEMES["nvfp4"](ROWS, COLUMNS), torch.half),
    ):
        assert plain_integers(kept, dtype) is None
    blocks = GPU_SCHEMES["e4m3-block"](256, 256)
    assert plain_blocks(blocks)
    for kept in (
        blocks.slice_rows(64, 192),
        blocks.slice_columns(0, 192),
        replace(blocks, input_scale=0.1),
        floats(256, 256, torch.float8_e5m2, (128, 128)),
        GPU_SCHEMES["e4m3-tensor"](256, 256),
    ):
        assert plain_blocks(kept) is None


def write_experts(folder, format_, inner=128):
    settings = EXPERTS | {"moe_intermediate_size": inner, "num_hidden_layers": 1}
    write_model(folder, "qwen3_moe", format_, **settings)


@pytest.mark.parametrize(
    ("format_", "options", "expected"),
    [
        (GPTQ, {}, {MARLIN, OUR_EXPERTS}),
        (AWQ, {"lowbit": {"kernels": "lowbit"}}, {OUR_DENSE, OUR_EXPERTS}),
        (AWQ, {"dtype": "bfloat16"}, {OUR_DENSE, OUR_EXPERTS, "cuBLAS in fp16"}),
        (BLOCK_FP8, {"lowbit": {"activations": "float"}}, {"Triton grouped"}),
        (AWQ, {"lowbit": {"experts": "cpu"}}, {MARLIN, "CPU kernel with int8 activations"}),
    ],
    ids=["act-order", "ours on request", "scales that bf16 lacks", "no rounding", "host experts"],
)
def test_who_takes_a_model(tmp_path, format_, options, expected):
    write_experts(tmp_path, format_)
    names = in_fork(kernels_of, tmp_path, **options)
    assert expected <= names
    assert {name for name in names if "vLLM" in name} <= expected


def spoil(operator, fault):
    from tests.rehearsal.stand_ins import STAND_INS

    sound = STAND_INS[operator]

    def spoiled(**given):
        out = sound(**given)
        if fault == "raises":
            raise RuntimeError("the provided PTX was compiled with an unsupported toolchain")
        return (
            given["output_s"].copy_(given["output_s"].roll(1, 0)) if out is None else out.mul_(1.2)
        )

    STAND_INS[operator] = spoiled


def after_spoiling(folder, operator, fault):
    return kernels_and_failures(folder, prepare=lambda: spoil(operator, fault))


def as_symmetric_gptq(name, weight):
    rounded = writers.rounded(weight, group=128, symmetric=True)
    return rounded.values, writers.gptq(rounded)


SYMMETRIC = (writers.gptq_config(group=128, sym=True), as_symmetric_gptq)


@pytest.mark.parametrize(
    ("format_", "operator", "fault", "failed", "successor"),
    [
        (AWQ, "marlin_gemm", "is wrong", MARLIN, OUR_DENSE),
        (AWQ, "gptq_marlin_repack", "raises", MARLIN_EXPERTS, OUR_EXPERTS),
        (AWQ, "moe_wna16_marlin_gemm", "is wrong", MARLIN_EXPERTS, OUR_EXPERTS),
        (BLOCK_FP8, "per_token_group_fp8_quant", "is wrong", FP8_EXPERTS, "Triton grouped"),
        *[(SYMMETRIC, "machete_mm", "raises", MACHETE, MARLIN)] * (CAPABILITY == 90),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_kernel_that_fails_is_replaced(tmp_path, format_, operator, fault, failed, successor):
    write_experts(tmp_path, format_, inner=256)
    names, failures = in_fork(after_spoiling, tmp_path, operator, fault)
    assert successor in names
    assert failed not in names
    assert any(f"{failed!r} FAILED" in line for line in failures)


@pytest.mark.parametrize(("inner", "expected"), [(256, MARLIN_EXPERTS), (128, OUR_EXPERTS)])
def test_marlin_gets_no_experts_that_are_one_group_wide(tmp_path, inner, expected):
    settings = EXPERTS | {"moe_intermediate_size": inner, "hidden_size": 256}
    write_model(tmp_path, "qwen3_moe", SYMMETRIC, **settings)
    assert expected in in_fork(kernels_of, tmp_path)


def check_second_half_of_the_experts(folder):
    """As under expert parallel, where a rank's places differ from the experts' ids."""
    from vllm.model_executor.layers.fused_moe.expert_map_manager import ExpertMapManager

    places = torch.tensor([-1, -1, 0, 1], dtype=torch.int32)
    ExpertMapManager.expert_map = places
    ExpertMapManager.map_global_to_local = lambda _, expert: int(places[expert])
    return kernels_of(folder)


@pytest.mark.parametrize(("format_", "expected"), [(AWQ, MARLIN_EXPERTS), (BLOCK_FP8, FP8_EXPERTS)])
def test_a_rank_that_has_only_some_experts(tmp_path, format_, expected):
    write_experts(tmp_path, format_)
    assert expected in in_fork(check_second_half_of_the_experts, tmp_path)
