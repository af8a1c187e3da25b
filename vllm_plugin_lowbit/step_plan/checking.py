"""Compares a plan with its function, for every token of a trial that was not recorded.

The two round differently, and over many layers a good plan drifts as far as a faulty one. So they
are compared at each product, and the function goes on from the plan's value.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from vllm_plugin_lowbit.step_plan.cells import UnplannableError
from vllm_plugin_lowbit.step_plan.native import Plan, Tensor
from vllm_plugin_lowbit.step_plan.recording import PROBED, Recording, Trial, tensors_in

# Of any one product, and of a token's average. With an FP8 cache, single ones are far off.
MAX_ERROR, MAX_MEAN_ERROR = 1.0, 0.07
# Two experts are tied within this share of the range of a token's scores, or this of the best one.
TIE, ROUNDING = 0.1, 2**-6


def check(plan: Plan, recording: Recording, trial: Trial, tokens: int) -> None:
    def by_token(results: Sequence[Tensor]) -> Tensor:
        pairs = zip(results, recording.outputs, strict=True)
        return torch.cat(
            [x.movedim(at.token_dimension, 0).reshape(tokens, -1) for x, at in pairs], 1
        )

    widths, last = recording.program.probes, torch.tensor([tokens - 1])
    probes = torch.empty(tokens, sum(widths), dtype=torch.float32)
    # The plan goes first, so that it finds in the cache only what it wrote itself.
    tail, results = map(by_token, plan.run_for_check(trial.inputs, trial.groups, last, probes))
    with _Following(probes.split(widths, 1) if widths else ()) as following:
        expected = tensors_in(trial.function(*trial.inputs))
    errors = torch.stack([*following.errors, _errors(results, by_token(expected))])
    is_close = errors.max() <= MAX_ERROR and errors.mean(0).max() <= MAX_MEAN_ERROR
    if not (is_close and torch.equal(tail[last], results[last])):
        raise UnplannableError("its plan gave another result than its own code")


def _errors(planned: Tensor, own: Tensor) -> Tensor:
    """For each token. One whose values all but cancel is measured against a usual token."""
    sizes = own.float().norm(dim=1)
    return (planned - own.float()).norm(dim=1) / sizes.clamp(min=sizes.median() + 1e-30)


class _Following(TorchDispatchMode):
    def __init__(self, probes: Sequence[Tensor]) -> None:
        super().__init__()
        self._probes = iter(probes)
        self.errors: list[Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        own = func(*args, **(kwargs or {}))
        if func.name() not in PROBED or not (planned := next(self._probes)).numel():
            return own
        if func is torch.ops.aten.topk.default:
            return _with_the_plans_ties(args[0], own[1], planned.long())
        self.errors.append(_errors(planned, own))
        return own.copy_(planned)


def _with_the_plans_ties(scores: Tensor, own: Tensor, planned: Tensor) -> tuple[Tensor, Tensor]:
    """Where the plan's choice is no near tie the function keeps its own, and the results differ."""
    low, high = scores.aminmax(dim=1)
    gaps = scores.gather(1, own).amin(1) - scores.gather(1, planned).amin(1)
    is_tie = gaps <= TIE * (high - low) + ROUNDING * high.abs()
    indices = torch.where(is_tie[:, None], planned, own)
    return scores.gather(1, indices), indices
