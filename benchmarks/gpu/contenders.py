"""lowbit's kernels and their peers.

Each takes a shape and returns the product with a random weight of its own, as a function of x. The
peers get random bytes in their packed shapes, since only their time is wanted.
"""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path

import torch

from vllm_plugin_lowbit import QuantizedWeight, kernels
from vllm_plugin_lowbit.kernels.gpu import cublas, fp8, int4
from vllm_plugin_lowbit.kernels.gpu.device import gpu_of
from vllm_plugin_lowbit.kernels.gpu.triton_kernels import generic
from vllm_plugin_lowbit.weight import Grid, ceil_div

Product = Callable[[torch.Tensor], torch.Tensor]
Contender = Callable[[int, int, torch.device], Product]

DTYPE = torch.bfloat16
E4M3 = torch.float8_e4m3fn
GROUP = 128
VLLM_UINT4B8 = 1125899907892224  # Its id for 4-bit codes with a zero point of 8.
VLLM_LIBRARY = "_C_stable_libtorch.abi3.so"


def words(*shape: int, device: torch.device) -> torch.Tensor:
    return torch.randint(-(2**31), 2**31 - 1, shape, dtype=torch.int32, device=device)


def scales(*shape: int, device: torch.device, dtype: torch.dtype = DTYPE) -> torch.Tensor:
    return (torch.rand(shape, device=device) / 256 + 0.004).to(dtype)


def fp8_codes(rows: int, columns: int, device: torch.device) -> torch.Tensor:
    return torch.randn(rows, columns, device=device, dtype=DTYPE).to(E4M3)


@functools.cache
def packed_int4(rows: int, columns: int, device: torch.device) -> kernels.PackedWeight:
    codes = torch.randint(16, (rows, columns), dtype=torch.uint8, device=device)
    grid = Grid(scales(rows, columns // GROUP, device=device), 1, GROUP)
    return kernels.pack(QuantizedWeight(codes, 4, scales=(grid,), zero=8))


@functools.cache
def packed_fp8(rows: int, columns: int, device: torch.device) -> kernels.PackedWeight:
    grid = Grid(block_scales(rows, columns, device), GROUP, GROUP)
    return kernels.pack(QuantizedWeight(fp8_codes(rows, columns, device), scales=(grid,)))


def block_scales(rows: int, columns: int, device: torch.device) -> torch.Tensor:
    return scales(ceil_div(rows, GROUP), columns // GROUP, device=device, dtype=torch.float32)


def ours(packed: Callable[..., kernels.PackedWeight], kernel: Callable | None = None) -> Contender:
    """With no `kernel`, the table chooses."""

    def prepare(rows: int, columns: int, device: torch.device) -> Product:
        data, layout = packed(rows, columns, device)
        weight = kernels.PackedWeight(data.clone(), layout)
        return lambda x: kernel(x, *weight, None) if kernel else kernels.linear(x, weight)

    return prepare


def cublas_bf16(rows: int, columns: int, device: torch.device) -> Product:
    weight = torch.randn(rows, columns, device=device, dtype=DTYPE)
    return lambda x: torch.nn.functional.linear(x, weight)


def peer_folders() -> list[Path]:
    """vLLM's folder, which is never imported, and any folder that a peer was copied to."""
    spec = importlib.util.find_spec("vllm")
    installed = [Path(spec.origin).parent] if spec and spec.origin else []
    return installed + [Path(folder) for folder in sys.path]


def find_peer(*names: str) -> Path:
    for path in (folder / name for folder in peer_folders() for name in names):
        if path.exists():
            return path
    raise FileNotFoundError(f"{names[0]} was not found")


@functools.cache
def vllm_operators() -> torch._ops._OpNamespace:
    torch.ops.load_library(str(find_peer(VLLM_LIBRARY)))
    return torch.ops._C


def marlin(rows: int, columns: int, device: torch.device) -> Product:
    gemm = vllm_operators().marlin_gemm
    codes, grid = (
        words(columns // 16, 2 * rows, device=device),
        scales(columns // GROUP, rows, device=device),
    )
    locks = torch.zeros(gpu_of(device).multiprocessors, dtype=torch.int32, device=device)
    weight = (None, codes, None, grid, None, None, locks, VLLM_UINT4B8)
    return lambda x: gemm(x, *weight, len(x), rows, columns, False, True, False)


def machete(rows: int, columns: int, device: torch.device) -> Product:
    operators, grid = vllm_operators(), scales(columns // GROUP, rows, device=device)
    stored = words(rows, columns // 8, device=device).T
    codes = operators.machete_prepack_B(stored, DTYPE, VLLM_UINT4B8, DTYPE)
    options = (VLLM_UINT4B8, None, grid, None, GROUP, None, None, None)
    return lambda x: operators.machete_mm(x, codes, *options)


def humming(rows: int, columns: int, device: torch.device) -> Product:
    config = {"dtype": "int4", "group_size": GROUP}
    layer = importlib.import_module("humming.layer").HummingLayer(
        shape_n=rows, shape_k=columns, weight_config=config, torch_dtype=DTYPE
    )
    layer.to(device).load_from_unquantized(torch.randn(rows, columns, device=device, dtype=DTYPE))
    layer.transform()
    return layer


def torch_int4(rows: int, columns: int, device: torch.device) -> Product:
    pairs = words(rows, columns // 8, device=device).view(torch.uint8)
    codes = torch._convert_weight_to_int4pack(pairs, 8)
    grid = scales(columns // GROUP, rows, 2, device=device)
    return lambda x: torch._weight_int4pack_mm(x, codes, GROUP, grid)


def block_peer(find_gemm: Callable[[], Callable]) -> Contender:
    """Every peer's activations come from our kernel, so that only the products differ."""

    def prepare(rows: int, columns: int, device: torch.device) -> Product:
        gemm = find_gemm()
        codes, grid = fp8_codes(rows, columns, device), block_scales(rows, columns, device)

        def product(x: torch.Tensor) -> torch.Tensor:
            x_codes, x_scales = fp8.quantize_blocks(x, columns)
            out = x.new_empty(len(x_codes), rows)
            gemm(out, x_codes.view(E4M3), x_scales.T, codes, grid)
            return out

        return product

    return prepare


def vllm_cutlass() -> Callable:
    gemm = vllm_operators().cutlass_scaled_mm
    return lambda out, x, x_scales, codes, grid: gemm(out, x, codes.T, x_scales, grid.T, None)


def deep_gemm() -> Callable:
    sys.path.append(str(find_peer("deep_gemm", "third_party/deep_gemm").parent))
    gemm = importlib.import_module("deep_gemm").fp8_gemm_nt
    return lambda out, x, x_scales, codes, grid: gemm((x, x_scales), (codes, grid), out)


def torch_blocks() -> Callable:
    return lambda out, x, x_scales, codes, grid: torch._scaled_mm(
        x, codes.T, x_scales, grid.T, out_dtype=DTYPE, out=out
    )


# The forced kernels show where the table's thresholds belong.
OUR_INT4 = {
    "lowbit": ours(packed_int4),
    "cuBLAS bf16": cublas_bf16,
    "our W4A16": ours(packed_int4, int4.product),
    "our dequantize": ours(packed_int4, functools.partial(cublas.product, int4.packed_columns)),
    "our Triton": ours(packed_int4, generic.product),
}
INT4_PEERS = {
    "Marlin": marlin,
    "Machete": machete,
    "torch": torch_int4,
    "Humming": humming,
}
OUR_FP8 = {
    "lowbit": ours(packed_fp8),
    "cuBLAS bf16": cublas_bf16,
    "our Triton": ours(packed_fp8, generic.product),
}
FP8_PEERS = {
    "vLLM CUTLASS": block_peer(vllm_cutlass),
    "torch": block_peer(torch_blocks),
    "DeepGEMM": block_peer(deep_gemm),
}
