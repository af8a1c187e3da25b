"""A text encoder's layers as a step plan.

BERT hides a token's type in the bits of its id, which a plan cannot follow. So the plan is of the
module that holds the layers, and whatever comes before it runs in PyTorch.
"""

import re
from typing import Any

import torch
from vllm.forward_context import get_forward_context, set_forward_context

from vllm_plugin_lowbit.serving.cpu.attention.encoder import LowbitEncoderAttention
from vllm_plugin_lowbit.serving.cpu.planning.planned_part import Call, PlannedPart, SharedMemory
from vllm_plugin_lowbit.serving.cpu.planning.trial import Runner, refuse_any
from vllm_plugin_lowbit.step_plan import RECORDED_TOKENS, UnplannableError


def encoder_layers(model: torch.nn.Module) -> list[str]:
    return [
        name
        for name, layer in model.named_modules()
        if isinstance(getattr(layer, "impl", None), LowbitEncoderAttention)
    ]


class PlannedEncoder:
    def __init__(self, runner: Runner) -> None:
        obstacles = {
            "--enforce-eager is set": runner.model_config.enforce_eager,
            "it is an encoder with adapters": runner.lora_config is not None,
            "it is an encoder of more than text": runner.supports_mm_inputs,
            "it is split into stages": runner.parallel_config.pipeline_parallel_size > 1,
        }
        refuse_any(obstacles)
        trunk = _trunk_of(runner.model)
        self._eager, tokens = trunk.forward, (min(max(RECORDED_TOKENS), runner.max_model_len),)
        with set_forward_context(None, runner.vllm_config):
            example = Call(_arguments_of(trunk, runner, *tokens), tokens)
            self._part = PlannedPart(trunk, self._eager, example, tokens, SharedMemory())
        self.plan = self._part.plan
        trunk.forward = self._forward

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        steps: Any = get_forward_context().attn_metadata
        if steps:
            starts = next(iter(steps.values()))
            tokens = (int(starts[-1]),)
            if self._part.takes(call := Call((args, kwargs), tokens)):
                return self._part.run(call, tokens, starts)
        return self._eager(*args, **kwargs)


def _trunk_of(model: torch.nn.Module) -> torch.nn.Module:
    """The owner of the list of layers."""
    owners = {re.split(r"\.?\w+\.\d+\.", name)[0] for name in encoder_layers(model)}
    if len(owners) != 1:
        raise UnplannableError("its layers are in several lists")
    return model.get_submodule(owners.pop())


def _arguments_of(trunk: torch.nn.Module, runner: Runner, tokens: int) -> tuple[tuple, dict]:
    seen = []
    ids = torch.randint(runner.vocab_size, (tokens,), generator=torch.Generator().manual_seed(0))
    inputs = {"input_ids": ids.int(), "positions": torch.arange(tokens), "inputs_embeds": None}
    eager = trunk.forward

    def watch(*args: Any, **kwargs: Any) -> Any:
        seen.append((args, kwargs))
        return eager(*args, **kwargs)

    trunk.forward = watch
    try:
        runner.model(**inputs, intermediate_tensors=None)
    finally:
        del trunk.forward
    if len(seen) != 1:
        raise UnplannableError("its layers are not run by one call")
    return seen[0]
