"""Mixture-of-experts layers on packed weights."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

import torch

from vllm_plugin_lowbit.kernels import backends
from vllm_plugin_lowbit.kernels.dense import Activations, may_quantize, with_unit_stride
from vllm_plugin_lowbit.kernels.packed import PackedWeight

Nonlinearity = Literal["silu", "gelu", "gelu_tanh", "relu2", "clamped_swiglu"]
NONLINEARITIES = get_args(Nonlinearity)  # In the order of csrc/cpu/kernel_table.h.
SWIGLU_LIMIT, SWIGLU_SLOPE = 7.0, 1.702


class PackedExperts(NamedTuple):
    """One projection of every expert. Its layout is private."""

    data: torch.Tensor
    table: torch.Tensor  # For each expert, an offset into data and a layout's index; or -1 and -1.
    layouts: tuple[int, ...]  # The fields of each distinct layout, one after another.


def stack(experts: Sequence[PackedWeight | None]) -> PackedExperts:
    """Experts may differ in scheme. `None` stands for one that another rank computes."""
    present = [expert for expert in experts if expert is not None]
    if not present:
        raise ValueError("a stack needs at least one expert")
    layouts = list(dict.fromkeys(expert.layout for expert in present))
    table, size = [], 0
    for expert in experts:
        table.append((-1, -1) if expert is None else (size, layouts.index(expert.layout)))
        size += 0 if expert is None else len(expert.data)
    device = present[0].data.device
    data = backends.backend_for(device).allocate(size, device)
    torch.cat([expert.data for expert in present], out=data)
    return PackedExperts(data, torch.tensor(table, device=device), sum(layouts, ()))


def unstack(experts: PackedExperts) -> list[PackedWeight | None]:
    """Views of what `stack` was given."""
    table = experts.table.tolist()
    starts = [start for start, _ in table if start >= 0]
    ends = dict(zip(starts, [*starts[1:], None], strict=True))
    size = len(experts.layouts) // (max(index for _, index in table) + 1)
    layouts = [
        tuple(experts.layouts[at : at + size]) for at in range(0, len(experts.layouts), size)
    ]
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
    return torch.ops.lowbit.moe.default(
        with_unit_stride(x),
        topk_weights.float().contiguous(),
        (topk_ids if topk_ids.is_cuda else topk_ids.long()).contiguous(),
        *((None, None, ()) if gate is None else gate),
        *up,
        *down,
        NONLINEARITIES.index(nonlinearity),
        may_quantize(activations),
        None if biases is None else with_unit_stride(biases.detach()),
    )
