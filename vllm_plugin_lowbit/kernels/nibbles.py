"""Plain 4-bit codes, which need no packing."""

import torch

from vllm_plugin_lowbit.kernels import backends


def dequant_int4(
    qweight: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor | None = None,
    signed: bool = False,
) -> torch.Tensor:
    """Returns [E, N, K] in the dtype of `scales`.

    Args:
        qweight: uint8 [E, N, K / 2], low nibble first.
        scales: [E, N, groups], each covering K / groups consecutive columns.
        zeros: uint8 [E, N / 2, groups], two rows to a byte, low nibble first. None means 8.
        signed: Reads the nibbles as two's complement, with no zero point.
    """
    if not qweight.is_meta:  # With no packed weight, nothing else has loaded the backend.
        backends.backend_for(qweight.device)
    zeros = None if zeros is None else zeros.contiguous()
    return torch.ops.lowbit.dequant_int4.default(
        qweight.contiguous(), scales.contiguous(), zeros, signed
    )
