"""Pools each request of a step on its own.

PyTorch multiplies by a pooler's matrices in an order that depends on the number of rows, so a
text's result would otherwise depend on its neighbours.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import torch


def pool_one_by_one(pooler: torch.nn.Module) -> None:
    pooler.forward = partial(_one_by_one, pooler.forward)


def _one_by_one(pool: Callable, hidden_states: torch.Tensor, pooling_metadata: Any) -> list:
    counts = pooling_metadata.get_pooling_cursor().num_scheduled_tokens_cpu.tolist()
    results = []
    for index, states in enumerate(hidden_states[: sum(counts)].split(counts)):
        own = pooling_metadata[index : index + 1]
        first = torch.zeros_like(own.pooling_cursor.first_token_indices_gpu)
        cursor = dataclasses.replace(
            own.pooling_cursor,
            first_token_indices_gpu=first,
            last_token_indices_gpu=first + (len(states) - 1),
        )
        results += list(pool(states, dataclasses.replace(own, pooling_cursor=cursor)))
    return results
