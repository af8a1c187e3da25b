"""The operators that vLLM expects in `torch.ops._C` on a CPU, which its CUDA wheel lacks.

Its runner calls them by name. With AMX or AVX-512 BF16 it would also repack its own linear layers
by some, unless a private flag is set. This can go when that wheel has them, or asks the platform.
"""

import torch
from vllm.model_executor.layers.linear import LinearBase

from vllm_plugin_lowbit.kernels.cpu.library import native

# Layers look these up when they are built, though with custom operators off they never call them.
LOOKED_UP_ONLY = ("gelu_new", "gelu_fast", "gelu_quick")


def define_missing_runner_ops() -> None:
    LinearBase._cpu_skip_gemm_dispatch = True  # type: ignore[attr-defined]
    for name in native.runner_op_names():
        if not hasattr(torch.ops._C, name):
            native.define_runner_op(name)
    for name in LOOKED_UP_ONLY:
        if not hasattr(torch.ops._C, name):
            torch.library.define(f"_C::{name}", "(Tensor(a!) out, Tensor input) -> ()")
