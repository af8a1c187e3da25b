"""Which kernel serves which scheme, shape and GPU: the first that fits and has not failed."""

import functools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from vllm_plugin_lowbit.kernels.gpu import cublas, fp8, int4
from vllm_plugin_lowbit.kernels.gpu.device import Gpu, gpu_of
from vllm_plugin_lowbit.kernels.gpu.layout import Layout
from vllm_plugin_lowbit.kernels.gpu.tiling import CUBLAS_TOKENS
from vllm_plugin_lowbit.kernels.gpu.triton_kernels import dequantization, generic


class Case(NamedTuple):
    """All that the choice depends on but the number of tokens."""

    device: torch.device
    layout: Layout
    dtype: torch.dtype
    may_quantize: bool = False
    is_grouped: bool = False

    @property
    def gpu(self) -> Gpu:
        return gpu_of(self.device)


class Kernel(NamedTuple):
    name: str
    run: Callable
    takes: Callable[[Case], bool] = lambda case: True
    from_tokens: int = 0


def _plain(case: Case) -> bool:
    return case.layout.is_plain(case.dtype)


def _fp16_under_bf16(case: Case) -> bool:
    return case.dtype == torch.bfloat16 and case.layout.is_plain(torch.float16)


def _int4(case: Case) -> bool:
    return case.layout.is_int4 and case.gpu.has_library and case.dtype.itemsize == 2


def _fp8_activations(case: Case) -> bool:
    return case.may_quantize and case.dtype.itemsize == 2 and case.gpu.capability >= 89


def _block_fp8(case: Case) -> bool:
    has_kernel = case.gpu.has_library and case.gpu.capability == 90
    return case.layout.is_block_fp8 and _fp8_activations(case) and has_kernel


def _row_scaled_fp8(case: Case) -> bool:
    return case.layout.is_row_scaled_fp8 and _fp8_activations(case)


_after_cuda = partial(cublas.product, int4.packed_columns)
_after_triton = partial(cublas.product, dequantization.packed_columns)

DENSE = (
    Kernel("cuBLAS", cublas.plain_product, _plain),
    Kernel("cuBLAS in fp16", cublas.fp16_product, _fp16_under_bf16),
    Kernel("CUTLASS block FP8", fp8.block_product, _block_fp8),
    Kernel("torch._scaled_mm", fp8.row_scaled_product, _row_scaled_fp8),
    Kernel("CUDA dequantization and cuBLAS", _after_cuda, _int4, CUBLAS_TOKENS),
    Kernel("CUDA W4A16", int4.product, _int4),
    Kernel("Triton dequantization and cuBLAS", _after_triton, from_tokens=CUBLAS_TOKENS),
    Kernel("Triton", generic.product),
    Kernel("Triton dequantization and cuBLAS", _after_triton),
)
GROUPED = (
    Kernel("CUDA grouped W4A16", int4.grouped_product, _int4),
    Kernel("Triton grouped", generic.write_product),
)

_failed: set[tuple[Case, str]] = set()


def choose(case: Case, tokens: int) -> Kernel:
    for kernel in _candidates(case):
        if tokens >= kernel.from_tokens:
            return kernel
    raise RuntimeError(
        f"Every kernel that could multiply a [{case.layout.rows}, {case.layout.inputs}] weight in "
        f"{case.dtype} failed lowbit's self-check on {case.gpu.name}. The log says how."
    )


def strike(case: Case, kernel: Kernel) -> None:
    _failed.add((case, kernel.name))
    _candidates.cache_clear()


@functools.cache
def _candidates(case: Case) -> list[Kernel]:
    rows = GROUPED if case.is_grouped else DENSE
    return [kernel for kernel in rows if kernel.takes(case) and (case, kernel.name) not in _failed]
