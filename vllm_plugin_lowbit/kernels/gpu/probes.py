"""Inputs on which a kernel is tried, and how near to float64 on the host its results must be."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from vllm_plugin_lowbit.kernels.gpu import tiling
from vllm_plugin_lowbit.kernels.gpu.device import gpu_of, logger
from vllm_plugin_lowbit.kernels.nonlinearities import activate

# One for each tile size and each side of a threshold.
DENSE_TOKENS = (1, 13, 29, tiling.SWAPPED_FP8_TOKENS + 3, tiling.CUBLAS_TOKENS + 1)
# Of an output's typical size. One wrong group in a hundred moves an output by about a tenth.
TOLERANCE = 0.05
FP8_TOLERANCE = 0.08  # Rounding an expert's inner values to FP8 can cost a sixteenth.
SCALED_TOGETHER = 128

# The float64 matrices of an expert, with any bias of each: its gate if it has one, up and down.
Expert = Sequence[tuple[Tensor, Tensor | float]]


class WrongResultError(Exception):
    pass


def passes(attempt: Callable[[], None], name: str, device: torch.device, what: str) -> bool:
    try:
        with torch.cuda.device(device if device.type == "cuda" else -1), torch.device("cpu"):
            attempt()
    except torch.OutOfMemoryError:
        raise  # No fault of the kernel's.
    except Exception as error:
        logger.error(
            "The kernel %r FAILED lowbit's self-check on %s and will not be used; the next takes "
            "over if there is one. Please report this. It was given %s, and raised %s: %s",
            *(name, gpu_of(device).name, what, type(error).__name__, error),
        )
        return False
    return True


def inputs(shape: tuple[int, int], dtype: torch.dtype, unit: float = 1.0) -> Tensor:
    """Rounding them to FP8 loses nothing, but each token's each group needs a scale of its own."""
    generator = torch.Generator().manual_seed(shape[0])
    values = torch.randint(-2, 3, shape, generator=generator).double()
    halvings = torch.randint(4, shape, generator=generator)
    groups = torch.arange(shape[1]) // SCALED_TOGETHER
    return (values * unit * 0.5 ** halvings[:, groups]).to(dtype)


def compare_rows(
    out: Tensor, x: Tensor, rows: Tensor, weight: Tensor, bias: Tensor | None = None
) -> None:
    """`weight` has the values of some neighbouring `rows`."""
    limits, x = torch.finfo(x.dtype), x.double()
    expected, actual = x @ weight.T, out[:, int(rows[0]) : int(rows[-1]) + 1].cpu().double()
    typical = (x.square() @ weight.square().T).sqrt()
    underflow = limits.smallest_normal * limits.eps * (1 + x.abs().sum(1, keepdim=True))
    allowed = TOLERANCE * typical + limits.eps * expected.abs() + underflow
    if bias is not None:
        expected += bias[rows]
        allowed += limits.eps * expected.abs()
    is_wrong = ~((actual - expected).abs() <= allowed) & (expected.abs() + allowed < limits.max)
    if is_wrong.any():
        token, row = is_wrong.nonzero()[0].tolist()
        raise WrongResultError(
            f"output [{token}, {rows[row]}] is {actual[token, row]:.6g} "
            f"instead of {expected[token, row]:.6g}"
        )


def routes(tokens: int, experts: int, chosen: int, known: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Weights and ids. Every expert may get work, but only the `known` count."""
    generator = torch.Generator().manual_seed(tokens)
    is_known = torch.isin(torch.arange(experts), torch.tensor(known))
    scores, ids = (torch.rand(tokens, experts, generator=generator) + is_known).topk(chosen)
    return ((scores - 0.75) * is_known[ids]).float(), ids.int()


def expert_inputs(tokens: int, known: Mapping[int, Expert], dtype: torch.dtype) -> Tensor:
    """Of a size that gives the nonlinearity values near 1, where the functions differ."""
    (first, _), *_ = next(iter(known.values()))
    length = first.norm(dim=1).mean().clamp(2**-8, 2**8)
    return inputs((tokens, first.shape[1]), dtype, 2.0 ** -float(length.log2().round()))


def compare_mixture(
    out: Tensor,
    x: Tensor,
    weights_and_ids: tuple[Tensor, Tensor],
    known: Mapping[int, Expert],
    nonlinearity: str,
    tolerance: float = TOLERANCE,
) -> None:
    limits = torch.finfo(x.dtype)
    for token in {0, len(x) // 2, len(x) - 1}:
        row, expected = x[token].double(), torch.zeros(x.shape[1], dtype=torch.float64)
        for share, expert in zip(*(each[token].tolist() for each in weights_and_ids), strict=True):
            if share:
                *inner, (down, bias) = known[expert]
                values = activate(nonlinearity, *(w @ row + b for w, b in reversed(inner)))
                expected += share * (down @ values + bias)
        error = (out[token].cpu().double() - expected).norm()
        allowed = tolerance * expected.norm() + limits.smallest_normal * len(row) ** 0.5
        if not error <= allowed and expected.abs().max() < limits.max:
            raise WrongResultError(f"token {token} is off by {error / expected.norm():.0%}")
