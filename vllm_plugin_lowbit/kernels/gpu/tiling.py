"""How work is cut for a GPU. These are starting points from the roofline, not yet tuned."""

from typing import NamedTuple

import torch

from vllm_plugin_lowbit.kernels.gpu.device import Gpu

CUBLAS_TOKENS = 256  # From here, dequantizing once costs less than doing so for every tile.
DEQUANTIZED_AT_ONCE = 1 << 24  # Elements. In 16 bits they fit the L2 cache of an A100 or H100.
SWAPPED_FP8_TOKENS = 64  # Up to here, CUTLASS takes the weight as its first operand.
SHORTEST_SPLIT = 512  # Columns. Less would not fill a pipeline.
MOST_SPLITS = 16
EXPERT_TILE_TOKENS = (16, 32, 64)


def tile_tokens(tokens: float, choices: tuple[int, ...]) -> int:
    return next((size for size in choices if size >= tokens), choices[-1])


def expert_tile_tokens(routes: int, experts: int) -> int:
    """Routing is uneven, so a tile has room for more than the mean."""
    return tile_tokens(1.5 * routes / experts, EXPERT_TILE_TOKENS)


def split_count(gpu: Gpu, blocks: int, tile_size: int, columns: int) -> int:
    """Cuts the columns until each multiprocessor has enough blocks to hide memory's latency."""
    wanted = gpu.multiprocessors * (3 if tile_size <= 16 else 2)
    return max(1, min(wanted // blocks, columns // SHORTEST_SPLIT, MOST_SPLITS))


class Routes(NamedTuple):
    """Which expert multiplies which rows. A route is one token's choice of one expert."""

    ids: torch.Tensor  # [routes]: the expert of each.
    slots: torch.Tensor  # [tiles, tokens a tile]: routes to one expert, then -1.
    experts: torch.Tensor  # [tiles]: that expert, or -1.


class Group(NamedTuple):
    """The experts of a stack that share one layout, and so one launch."""

    routes: Routes
    table: torch.Tensor
    layout_index: int


def group_arguments(group: Group | None) -> tuple:
    """A Triton kernel's `ids`, `table`, `expert_count` and `layout_index`."""
    if group is None:
        return None, None, 0, 0
    return group.routes.ids, group.table, len(group.table), group.layout_index
