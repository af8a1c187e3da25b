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
    (experts, rows, pairs), groups = qweight.shape, scales.shape[2]
    if scales.shape[:2] != (experts, rows) or not groups or 2 * pairs % groups:
        raise RuntimeError(f"scales must be [{experts}, {rows}, groups that divide {2 * pairs}]")
    if zeros is not None and signed:
        raise RuntimeError("signed codes have no zero point, so zeros must be None")
    if zeros is not None and zeros.shape != (experts, ceil_div(rows, 2), groups):
        raise RuntimeError(f"zeros must be [{experts}, {ceil_div(rows, 2)}, {groups}]")
    if any(codes is not None and codes.dtype != torch.uint8 for codes in (qweight, zeros)):
        raise RuntimeError("qweight and zeros must be uint8")
    codes = _halves(qweight ^ 0x88 if signed else qweight, 2)  # Two's complement, plus 8.
    values = codes.view(experts, rows, groups, 2 * pairs // groups).float()
    values -= 8 if zeros is None else _halves(zeros, 1)[:, :rows, :, None]
    return values.mul_(scales[..., None]).to(scales.dtype).flatten(2)


def _halves(pairs: torch.Tensor, dim: int) -> torch.Tensor:
    return torch.stack([pairs & 15, pairs >> 4], dim + 1).flatten(dim, dim + 1)
