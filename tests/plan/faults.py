"""Mistakes that a plan could make, planted in each one that is built."""

import torch

from vllm_plugin_lowbit import step_plan
from vllm_plugin_lowbit.step_plan import Plan
from vllm_plugin_lowbit.step_plan.program import KINDS, Op


def of_kind(program, name):
    return [each for each in program.instructions if each.kind is KINDS[name]]


def change_programs(patch, change):
    def build(recording, max_tokens):
        change(recording.program)
        return Plan(recording, max_tokens)

    patch.setattr(step_plan, "Plan", build)


def wrong_position(patch):
    """Halved: rotary embeddings would hide a shift of all positions."""

    run = Plan._run_body

    def run_body(plan, inputs, *rest):  # Of a model's inputs, only the positions are int64.
        return run(plan, [x // 2 if x.dtype == torch.int64 else x for x in inputs], *rest)

    patch.setattr(Plan, "_run_body", run_body)


def wrong_slot(patch):
    """Each token takes the slot of the one before it."""
    run = Plan._run_segment

    def run_segment(plan, segment, tokens, groups, probes):
        groups = [each._replace(slots=each.slots.roll(1)) for each in groups]
        run(plan, segment, tokens, groups, probes)

    patch.setattr(Plan, "_run_segment", run_segment)


def missing_residual(patch):
    """The last attention replaces the hidden state, where it should be added to it."""

    def change(program):
        kinds = enumerate(each.kind for each in program.instructions)
        start = max(place for place, kind in kinds if kind is KINDS["attention"])
        add = next(x for x in program.instructions[start:] if x.settings.get("op") == Op.ADD)
        add.settings["op"] = Op.COPY

    change_programs(patch, change)


def missing_cache_write(patch):
    def change(program):
        write = of_kind(program, "cache_write")[-1]
        program.instructions = [each for each in program.instructions if each is not write]

    change_programs(patch, change)


def early_tail(patch):
    """Unwanted tokens are dropped before they have left their keys and values."""
    patch.setattr(step_plan.native, "_start_of_tail", lambda kinds: 0)


FAULTS = [wrong_position, wrong_slot, missing_residual, missing_cache_write, early_tail]
