"""What a layer of experts does between its products and after them."""

import torch
import triton
import triton.language as tl

from vllm_plugin_lowbit.kernels.nonlinearities import SWIGLU_LIMIT, SWIGLU_SLOPE
from vllm_plugin_lowbit.kernels.operators import ExpertLayer

TILE = 1024
LIMIT, SLOPE = tl.constexpr(SWIGLU_LIMIT), tl.constexpr(SWIGLU_SLOPE)


@triton.jit
def activate_kernel(
    up: tl.tensor, gate: tl.tensor, size: tl.tensor, nonlinearity: tl.constexpr, tile: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64) * tile + tl.arange(0, tile)
    ups = tl.load(up + index, index < size).to(tl.float32)
    x = ups if gate is None else tl.load(gate + index, index < size).to(tl.float32)
    if nonlinearity == "silu":
        values = x * tl.sigmoid(x)
    elif nonlinearity == "gelu":
        values = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif nonlinearity == "gelu_tanh":
        values = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif nonlinearity == "clamped_swiglu":
        x = tl.where(x > LIMIT, LIMIT, x)
        values = x * tl.sigmoid(x * SLOPE)
        ups = tl.where(ups > LIMIT, LIMIT, tl.where(ups < -LIMIT, -LIMIT, ups)) + 1
    else:
        tl.static_assert(nonlinearity == "relu2")
        values = tl.where(x < 0, 0.0, x * x)
    tl.store(up + index, values if gate is None else values * ups, index < size)


def activate(up: torch.Tensor, gate: torch.Tensor | None, nonlinearity: str) -> torch.Tensor:
    """Overwrites `up`."""
    activate_kernel[(triton.cdiv(up.numel(), TILE),)](up, gate, up.numel(), nonlinearity, TILE)
    return up


@triton.jit
def _holds(table: tl.tensor, expert: tl.tensor, expert_count: tl.tensor) -> tl.tensor:
    return tl.load(table + 2 * expert, (expert >= 0) & (expert < expert_count), other=-1) >= 0


@triton.jit
def combine_kernel(
    out: tl.tensor,
    results: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    gate_table: tl.tensor,
    up_table: tl.tensor,
    down_table: tl.tensor,
    expert_count: tl.tensor,
    width: tl.tensor,
    chosen: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * tile + tl.arange(0, tile)
    sums = tl.zeros((tile,), tl.float32)
    for choice in tl.static_range(chosen):
        route = token * chosen + choice
        expert = tl.load(ids + route).to(tl.int64)
        is_here = _holds(up_table, expert, expert_count)
        result = tl.load(results + route * width + columns, is_here & (columns < width), other=0.0)
        sums += tl.where(is_here, tl.load(weights + route), 0.0) * result.to(tl.float32)
        # What a CPU refuses. To raise an error, the host would have to wait for the ids.
        is_whole = _holds(gate_table, expert, expert_count) & _holds(
            down_table, expert, expert_count
        )
        sums = tl.where((expert >= expert_count) | (is_here & ~is_whole), float("nan"), sums)
    tl.store(out + token * width + columns, sums, columns < width)


def combine(
    results: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, layer: ExpertLayer
) -> torch.Tensor:
    """Each token's weighted sum of its routes' results, in the order of its choices."""
    (tokens, chosen), width = ids.shape, results.shape[1]
    out = results.new_empty(tokens, width)
    tables = [stack.table for stack in (layer.gate or layer.up, layer.up, layer.down)]
    combine_kernel[tokens, triton.cdiv(width, TILE)](
        out, results, weights, ids, *tables, len(layer.up.table), width, chosen, TILE
    )
    return out
