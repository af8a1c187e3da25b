"""`dequant_int4` on a GPU."""

import torch

from vllm_plugin_lowbit.kernels.gpu.device import gpu_of
from vllm_plugin_lowbit.weight import ceil_div


def dequant_int4(
    qweight: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None, signed: bool
) -> torch.Tensor:
    if qweight.dim() != 3 or scales.dim() != 3:
        raise RuntimeError("qweight must be [E, N, K / 2] and scales [E, N, groups]")
    if not gpu_of(qweight.device).has_library:
        return _with_torch(qweight, scales, zeros, signed)
    out = scales.new_empty((*qweight.shape[:2], 2 * qweight.shape[2]))
    torch.ops.lowbit.cuda_dequantize_plain.default(
        out.flatten(0, 1), qweight, scales, zeros, signed
    )
    return out


def _with_torch(
    qweight: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None, signed: bool
) -> torch.Tensor:
    """Without the library nothing has checked the arguments. The views check some of them."""
    (experts, rows, pairs), groups = qweight.shape, scales.shape[2]
    if scales.shape[:2] != (experts, rows) or not groups:
        raise RuntimeError(f"scales must be [{experts}, {rows}, groups]")
    if zeros is not None and signed:
        raise RuntimeError("signed codes have no zero point, so zeros must be None")
    codes = _halves(qweight ^ 0x88 if signed else qweight, 2)  # Two's complement, plus 8.
    values = codes.view(experts, rows, groups, 2 * pairs // groups).float()
    zeros = None if zeros is None else zeros.view(experts, ceil_div(rows, 2), groups, 1)
    values -= 8 if zeros is None else _halves(zeros, 1)[:, :rows]
    return values.mul_(scales[..., None]).to(scales.dtype).flatten(2)


def _halves(pairs: torch.Tensor, dim: int) -> torch.Tensor:
    if pairs.dtype != torch.uint8:
        raise RuntimeError("qweight and zeros must be uint8")
    return torch.stack([pairs & 15, pairs >> 4], dim + 1).flatten(dim, dim + 1)
