"""Keeps vLLM from repacking the linear layers that it holds itself. Our CPU worker installs it.

With AMX or AVX-512 BF16 it would call operators that its CUDA wheel lacks, and only a private flag
of a layer stops it. This can go once it asks the platform, or looks for the operators first.
"""

from vllm.model_executor.layers.linear import LinearBase


def keep_linear_layers_plain() -> None:
    LinearBase._cpu_skip_gemm_dispatch = True  # type: ignore[attr-defined]
