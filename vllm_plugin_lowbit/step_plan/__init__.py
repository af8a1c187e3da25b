"""The step plan: a function of tokens, recorded once and then run without Python.

    recording -> lowering -> Program -> allocation -> Plan -> checking

Nothing here knows vLLM or any architecture. Under `torch.inference_mode`, for a module of width 64:

    plan = make_plan(lambda tokens: Trial(module, [torch.randn(tokens, 64)]), module, 512)
    (result,) = plan.run([x])
"""

from collections.abc import Callable, Iterator

import torch

from vllm_plugin_lowbit.step_plan.cells import UnplannableError
from vllm_plugin_lowbit.step_plan.checking import check
from vllm_plugin_lowbit.step_plan.host import CacheGroup
from vllm_plugin_lowbit.step_plan.native import Plan
from vllm_plugin_lowbit.step_plan.recording import Recording, Trial, record

__all__ = [
    "PLAN_FAILURES",
    "CacheGroup",
    "Plan",
    "Trial",
    "UnplannableError",
    "make_plan",
    "tensors_of",
]

# Two counts show up whatever depends on the count. Few models have a dimension of either size.
RECORDED_TOKENS, CHECKED_TOKENS = (11, 13), 12
# A function can run without a plan, so a caller may take any of these to mean that it has none.
PLAN_FAILURES = (UnplannableError, RuntimeError, MemoryError, OSError)


@torch.inference_mode()
def make_plan(trial: Callable[[int], Trial], weights: torch.nn.Module, max_tokens: int) -> Plan:
    """`trial(tokens)` makes up new inputs. Besides those, the function may read only `weights`.

    It always takes four passes, even after a failure, since other ranks may be waiting for them.
    """
    first, second = (_record(trial(tokens), tokens, weights) for tokens in RECORDED_TOKENS)
    unseen = trial(CHECKED_TOKENS)
    try:
        if isinstance(first, Exception):
            raise first
        if isinstance(second, Exception) or not first.matches(second):
            raise UnplannableError("what it computes depends on the number of tokens")
        plan = Plan(first, max(max_tokens, CHECKED_TOKENS))
    except PLAN_FAILURES:
        for _ in ("the plan's pass", "the function's own"):
            unseen.function(*unseen.inputs)
        raise
    check(plan, first, unseen, CHECKED_TOKENS)
    return plan


def _record(trial: Trial, tokens: int, weights: torch.nn.Module) -> Recording | Exception:
    try:
        return record(trial, tokens, tensors_of(weights))
    except PLAN_FAILURES as reason:
        return reason


def tensors_of(model: torch.nn.Module) -> Iterator[torch.Tensor]:
    yield from model.parameters()
    yield from model.buffers()
    for module in model.modules():
        yield from (value for value in vars(module).values() if isinstance(value, torch.Tensor))
