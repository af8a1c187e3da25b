"""Sorts routes into tiles by expert, on the GPU and without atomics, so always alike."""

import torch
import triton
import triton.language as tl

from vllm_plugin_lowbit.kernels.gpu.tiling import Routes

CHUNK = 1024


@triton.jit(do_not_specialize=["route_count", "size"])
def count_kernel(
    counts: tl.tensor,
    tiles: tl.tensor,
    ids: tl.tensor,
    route_count: tl.tensor,
    size: tl.tensor,
    chunk: tl.constexpr,
) -> None:
    """A program counts one expert's routes, and marks its share of `tiles` as empty."""
    expert, within = tl.program_id(0), tl.arange(0, chunk)
    found = tl.zeros((chunk,), tl.int32)
    for start in range(0, route_count, chunk):
        is_route = start + within < route_count
        found += (is_route & (tl.load(ids + start + within, is_route) == expert)).to(tl.int32)
    tl.store(counts + expert, tl.sum(found, 0))
    for start in range(expert * chunk, size, tl.num_programs(0) * chunk):
        tl.store(tiles + start + within, -1, start + within < size)


@triton.jit(do_not_specialize=["route_count"], do_not_specialize_on_alignment=["experts"])
def place_kernel(
    slots: tl.tensor,
    experts: tl.tensor,
    counts: tl.tensor,
    ids: tl.tensor,
    route_count: tl.tensor,
    tile_tokens: tl.constexpr,
    most_experts: tl.constexpr,
    chunk: tl.constexpr,
) -> None:
    expert, earlier = tl.program_id(0), tl.arange(0, most_experts)
    if tl.load(counts + expert) == 0:
        return
    earlier_counts = tl.load(counts + earlier, earlier < expert, other=0)
    taken = tl.sum((earlier_counts + tile_tokens - 1) // tile_tokens, 0) * tile_tokens
    for start in range(0, route_count, chunk):
        routes = start + tl.arange(0, chunk)
        is_mine = (routes < route_count) & (tl.load(ids + routes, routes < route_count) == expert)
        places = taken + tl.cumsum(is_mine.to(tl.int32), 0) - 1
        tl.store(slots + places, routes, is_mine)
        tl.store(experts + places // tile_tokens, expert, is_mine & (places % tile_tokens == 0))
        taken += tl.sum(is_mine.to(tl.int32), 0)


def sort_routes(ids: torch.Tensor, expert_count: int, tile_tokens: int) -> Routes:
    """The host never learns the counts, so there are tiles for the worst case."""
    used = min(len(ids), expert_count)
    tile_count = used + (len(ids) - used) // tile_tokens
    tiles = ids.new_empty(tile_count * (tile_tokens + 1), dtype=torch.int32)
    slots, experts = tiles.split([tile_count * tile_tokens, tile_count])
    counts = tiles.new_empty(expert_count)
    count_kernel[(expert_count,)](counts, tiles, ids, len(ids), len(tiles), CHUNK)
    most_experts = triton.next_power_of_2(expert_count)
    place_kernel[(expert_count,)](
        slots, experts, counts, ids, len(ids), tile_tokens, most_experts, CHUNK
    )
    return Routes(ids, slots.view(tile_count, tile_tokens), experts)
