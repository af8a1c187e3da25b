"""What a process needs before it builds a model for our CPU platform."""

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import LinearBase

from vllm_plugin_lowbit.kernels.cpu.library import native
from vllm_plugin_lowbit.serving.models.traits import has_sparse_attention
from vllm_plugin_lowbit.serving.seams import Process, When, install

# Layers look these up when they are built, though with custom operators off they never call them.
LOOKED_UP_ONLY = ("gelu_new", "gelu_fast", "gelu_quick")


def prepare_process(config: VllmConfig) -> None:
    model = config.model_config
    define_missing_runner_ops()
    present = When.of(
        cpu=True,
        images=model.is_multimodal_model,
        pooling=model.runner_type == "pooling",
        recurrent=model.is_hybrid,
        sparse=has_sparse_attention(model),
    )
    install(Process.WORKER, present)
    # With AMX or AVX-512 BF16, vLLM would repack its own linear layers by operators that it lacks.
    LinearBase._cpu_skip_gemm_dispatch = True  # type: ignore[attr-defined]
    torch.set_num_threads(1)  # Its OpenMP threads would spin on the cores that ours need.
    # Tracing the sampler's helpers for an eager backend would cost seconds and gain nothing.
    torch.compiler.set_stance("force_eager")


def define_missing_runner_ops() -> None:
    """vLLM's runner calls them by name in `torch.ops._C`, but its CUDA wheel lacks them."""
    for name in native.runner_op_names():
        if not hasattr(torch.ops._C, name):
            native.define_runner_op(name)
    for name in LOOKED_UP_ONLY:
        if not hasattr(torch.ops._C, name):
            torch.library.define(f"_C::{name}", "(Tensor(a!) out, Tensor input) -> ()")
