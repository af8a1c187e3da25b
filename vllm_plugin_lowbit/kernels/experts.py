"""Mixture-of-experts layers on packed weights."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from vllm_plugin_lowbit.kernels import backends
from vllm_plugin_lowbit.kernels.dense import with_unit_stride
from vllm_plugin_lowbit.kernels.nonlinearities import NONLINEARITIES, Nonlinearity
from vllm_plugin_lowbit.kernels.operators import ExpertLayer, PackedExperts
from vllm_plugin_lowbit.kernels.packed import PackedWeight
from vllm_plugin_lowbit.options import Activations, may_quantize


class SharedExpert(NamedTuple):
    """One that takes every token. Only a CPU has it, and only for serving."""

    gate: PackedWeight
    up: PackedWeight
    down: PackedWeight
    weight: float = 1.0


def stack(experts: Sequence[PackedWeight | None]) -> PackedExperts:
    """Experts may differ in scheme. `None` stands for one that another rank computes."""
    present = [expert for expert in experts if expert is not None]
    if not present:
        raise ValueError("a stack needs at least one expert")
    layouts = list(dict.fromkeys(expert.layout for expert in present))
    table, size = [], 0
    for expert in experts:
        table.append((-1, -1) if expert is None else (size, layouts.index(expert.layout)))
        size += 0 if expert is None else expert.data.nbytes
    device = present[0].data.device
    data = backends.backend_for(device).concatenate([expert.data for expert in present])
    return PackedExperts(data, torch.tensor(table, device=device), sum(layouts, ()))


def unstack(experts: PackedExperts) -> list[PackedWeight | None]:
    """Views of what `stack` was given."""
    table = experts.table.tolist()
    starts = [start for start, _ in table if start >= 0]
    ends = dict(zip(starts, [*starts[1:], None], strict=True))
    layouts = backends.backend_for(experts.data.device).parse_layouts(experts.layouts)
    return [
        None if start < 0 else PackedWeight(experts.data[start : ends[start]], layouts[index])
        for start, index in table
    ]


def moe(
    x: torch.Tensor,
    gate: PackedExperts | None,
    up: PackedExperts,
    down: PackedExperts,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    *,
    nonlinearity: Nonlinearity = "silu",
    activations: Activations = "auto",
    biases: torch.Tensor | None = None,
    shared: SharedExpert | None = None,
) -> torch.Tensor:
    """For each row of `x`, the weighted sum over its experts of `down(f(gate(x)) * up(x))`.

    Without a gate it is `down(f(up(x)))`. `topk_weights` and `topk_ids` are [tokens, k], and a
    negative id adds nothing. On a CPU, a row's bits do not depend on its batch.

    `clamped_swiglu` is gpt-oss's gating, which also changes `up`. `biases` has a row for each
    expert, with those of its gate, up and down in turn. They get no gradient.
    """
    if nonlinearity not in NONLINEARITIES:
        raise ValueError(f"nonlinearity is {nonlinearity!r}. Choose from {NONLINEARITIES}.")
    if topk_weights.shape != topk_ids.shape or topk_ids.is_floating_point():
        raise ValueError("topk_ids must be integers, in the shape of topk_weights")
    biases = None if biases is None else with_unit_stride(biases.detach())
    layer = ExpertLayer(gate, up, down, nonlinearity, may_quantize(activations), biases)
    weights = topk_weights.float().contiguous()
    ids = (topk_ids if topk_ids.is_cuda else topk_ids.long()).contiguous()
    arguments = with_unit_stride(x), weights, ids, *layer.arguments()
    if shared is None:
        return torch.ops.lowbit.moe.default(*arguments)
    if biases is not None:
        raise ValueError("a layer with a shared expert can have no biases")
    matrices = (part for matrix in shared[:3] for part in matrix)
    return torch.ops.lowbit.shared_moe.default(*arguments[:-1], *matrices, shared.weight)
