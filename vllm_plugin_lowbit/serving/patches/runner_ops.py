"""The operators that vLLM expects in `torch.ops._C` on a CPU, which its CUDA wheel lacks.

Its runner calls them by name. This can go when that wheel has them, or asks the platform for them.
"""

from typing import Any

import torch

from vllm_plugin_lowbit.kernels.cpu.library import native

# The length of the int64 vector that an operator returns, from its arguments.
RESULT_LENGTHS = {
    "gumbel_sample_cpu": lambda logits, *_: logits.shape[0],
    "combine_sampled_and_draft_tokens_cpu": lambda *arguments: arguments[-2],
    "get_prompt_logprobs_token_ids_cpu": lambda num_tokens, *_: num_tokens,
}

# Layers look these up when they are built, though with custom operators off they never call them.
LOOKED_UP_ONLY = ("gelu_new", "gelu_fast", "gelu_quick")


def define_missing_runner_ops() -> None:
    for name in native.runner_op_names():
        if not hasattr(torch.ops._C, name):
            native.define_runner_op(name)
            if name in RESULT_LENGTHS:
                _register_fake(name)
    for name in LOOKED_UP_ONLY:
        if not hasattr(torch.ops._C, name):
            torch.library.define(f"_C::{name}", "(Tensor(a!) out, Tensor input) -> ()")


def _register_fake(name: str) -> None:
    @torch.library.register_fake(f"_C::{name}")
    def fake(*arguments: Any) -> torch.Tensor:
        return arguments[1].new_empty(RESULT_LENGTHS[name](*arguments), dtype=torch.int64)
