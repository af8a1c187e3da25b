"""What the operators in vLLM's CUDA libraries compute, in torch, on their own layouts.

All of vLLM's Python runs above them: its selectors, its repacking, and its Triton kernel for FP8
experts. Marlin's layout is undone with vLLM's own permutations. Machete's is private to its
library, so here it stays as it is.
"""

import functools

import torch
import vllm._custom_ops  # noqa: F401  (it loads the libraries)
from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_test
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    unpack_quantized_values_into_int32 as unpack,
)
from vllm.scalar_type import ScalarType, scalar_types

FIELDS = {4: scalar_types.uint4, 8: scalar_types.uint8}
STAND_INS = {}  # By operator. A test may replace one.


def stands_in(library):
    def register(function):
        name = function.__name__
        schema = getattr(getattr(torch.ops, library), name).default._schema
        names = [argument.name for argument in schema.arguments]
        defaults = {each.name: each.default_value for each in schema.arguments}

        def call(*args, **kwargs):
            return STAND_INS[name](**defaults | dict(zip(names, args, strict=False)) | kwargs)

        STAND_INS[name] = function
        torch.library.impl(f"{library}::{name}", "CPU", call)
        return function

    return register


def undone(permute, permuted, shape):
    places = permute(torch.arange(permuted.numel()).view(shape)).flatten()
    return (
        torch.empty_like(permuted.flatten()).index_copy_(0, places, permuted.flatten()).view(shape)
    )


@functools.cache
def zero_places(groups, rows):
    """vLLM packs zero points as it permutes them, so their places are found a nibble at a time."""
    index = torch.arange(groups * rows).view(groups, rows)
    digits = (
        unpack(marlin_utils.marlin_zero_points(index >> at & 15, groups, rows, 4), FIELDS[4], 1)
        << at
        for at in range(0, index.numel().bit_length(), 4)
    )
    return sum(digits).long()


def marlin_matrix(codes, scales, zeros, type_id, inputs, rows):
    kind, groups = ScalarType.from_id(type_id), len(scales)
    order = marlin_utils_test.get_weight_perm(kind.size_bits)
    values = undone(
        lambda x: marlin_utils_test.marlin_permute_weights(x, inputs, rows, order),
        unpack(codes, FIELDS[kind.size_bits], 1),
        (inputs, rows),
    )
    group = inputs // groups
    permute = functools.partial(marlin_utils.marlin_permute_scales, size_k=inputs, size_n=rows)
    scales = undone(functools.partial(permute, group_size=group), scales, (groups, rows))
    if zeros is None or not zeros.numel():
        values = values - kind.bias
    else:
        assert kind == scalar_types.uint4
        zeros = undone(lambda _: zero_places(groups, rows), unpack(zeros, kind, 1), (groups, rows))
        values = values - zeros.repeat_interleave(group, 0)
    return values * scales.float().repeat_interleave(group, 0)


@stands_in("_C")
def gptq_marlin_repack(b_q_weight, size_k, size_n, num_bits, **_):
    assert b_q_weight.is_contiguous()
    codes, order = unpack(b_q_weight, FIELDS[num_bits]), marlin_utils_test.get_weight_perm(num_bits)
    return marlin_utils_test.marlin_weights(codes, size_k, size_n, num_bits, order)


@stands_in("_C")
def marlin_gemm(a, b_q_weight, b_scales, b_zeros_or_none, b_type_id, size_k, size_n, **_):
    assert (a.dtype, a.stride(1), a.stride(0) % 8) == (b_scales.dtype, 1, 0)
    weight = marlin_matrix(b_q_weight, b_scales, b_zeros_or_none, b_type_id, size_k, size_n)
    return (a.float() @ weight).to(a.dtype)


@stands_in("_C")
def machete_prepack_B(B, **_):
    assert B.stride(0) == 1
    return B.clone()


@stands_in("_C")
def machete_mm(A, B, b_type, group_scales, group_zeros, group_size, **_):
    assert (group_zeros, group_scales.dtype) == (None, A.dtype)
    kind = ScalarType.from_id(b_type)
    weight = (unpack(B, kind) - kind.bias) * group_scales.float().repeat_interleave(group_size, 0)
    return (A.float() @ weight).to(A.dtype)


@stands_in("_C")
def silu_and_mul(result, input):
    gate, up = input.float().chunk(2, -1)
    result.copy_(torch.nn.functional.silu(gate) * up)


@stands_in("_C")
def gelu_tanh_and_mul(out, input):
    gate, up = input.float().chunk(2, -1)
    out.copy_(torch.nn.functional.gelu(gate, approximate="tanh") * up)


@stands_in("_C")
def per_token_group_fp8_quant(input, output_q, output_s, group_size, eps, fp8_max, **_):
    groups = input.float().unflatten(-1, (-1, group_size))
    output_s.copy_(groups.abs().amax(-1).nan_to_num().clamp(min=eps) / fp8_max)
    output_q.copy_((groups / output_s[..., None]).clamp(-fp8_max, fp8_max).flatten(-2))


@stands_in("_moe_C")
def moe_align_block_size(topk_ids, block_size, sorted_token_ids, experts_ids, **rest):
    ids, places, start = topk_ids.flatten(), rest["maybe_expert_map"], 0
    ids = ids if places is None else places[ids]
    sorted_token_ids.fill_(len(ids))
    experts_ids.fill_(-1)
    for expert in ids[ids >= 0].unique():
        for routes in (ids == expert).nonzero()[:, 0].split(block_size):
            sorted_token_ids[start : start + len(routes)] = routes
            experts_ids[start // block_size] = expert
            start += block_size
    rest["num_tokens_post_pad"].fill_(start)


@stands_in("_moe_C")
def moe_sum(input, output, topk_ids, expert_map):
    is_here = True if expert_map is None else expert_map[topk_ids, None] >= 0
    output.copy_(input.float().where(torch.as_tensor(is_here), 0).sum(1))


@stands_in("_moe_C")
def moe_wna16_marlin_gemm(a, c_or_none, b_q_weight, b_scales, b_zeros_or_none, **rest):
    shape, size = (rest["b_type_id"], rest["size_k"], rest["size_n"]), rest["moe_block_size"]
    routes = rest["sorted_token_ids"][: rest["num_tokens_past_padded"]]
    experts = rest["expert_ids"].repeat_interleave(size)[: len(routes)]
    for expert in experts.unique():
        own = routes[(experts == expert) & (routes < len(c_or_none))]
        zeros = None if b_zeros_or_none is None else b_zeros_or_none[expert]
        weight = marlin_matrix(b_q_weight[expert], b_scales[expert], zeros, *shape)
        shares = rest["topk_weights"].flatten()[own, None] if rest["mul_topk_weights"] else 1
        c_or_none[own] = (a[own // rest["top_k"]].float() @ weight * shares).to(a.dtype)
    return c_or_none


@stands_in("_moe_C")
def topk_softmax(topk_weights, topk_indices, gating_output, renormalize, **_):
    weights, ids = gating_output.float().softmax(-1).topk(topk_weights.shape[1])
    topk_weights.copy_(weights / weights.sum(1, keepdim=True) if renormalize else weights)
    topk_indices.copy_(ids)
