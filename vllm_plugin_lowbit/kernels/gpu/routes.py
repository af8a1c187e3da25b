"""Which expert multiplies which rows. A route is one token's choice of one expert."""

from typing import NamedTuple

import torch


class Routes(NamedTuple):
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
