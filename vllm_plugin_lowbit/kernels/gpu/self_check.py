"""Runs each chosen kernel on the user's GPU before it serves, and strikes out those that fail.

The weight is the real one, so shapes and layouts are those that will serve. Its first and last rows
are compared with a float64 product on the host.
"""

import functools
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from vllm_plugin_lowbit.kernels.gpu import table, tiling
from vllm_plugin_lowbit.kernels.gpu.device import gpu_of, logger
from vllm_plugin_lowbit.kernels.gpu.layout import (
    PANEL_ROWS,
    Layout,
    Packed,
    parse_layouts,
    view,
    write_plane,
)
from vllm_plugin_lowbit.kernels.gpu.reference import read_panel
from vllm_plugin_lowbit.kernels.gpu.routes import Group
from vllm_plugin_lowbit.kernels.gpu.table import Case, Kernel
from vllm_plugin_lowbit.kernels.gpu.triton_kernels.routing import sort_routes
from vllm_plugin_lowbit.kernels.operators import PackedExperts

# One for each tile size and each side of a threshold.
DENSE_TOKENS = (1, 13, 29, tiling.SWAPPED_FP8_TOKENS + 3, tiling.CUBLAS_TOKENS + 1)
TOKENS_WITH_BIAS = DENSE_TOKENS[2]
MANY_ROUTED_TOKENS = 128
# Of an output's typical size. One wrong group in a hundred moves an output by about a tenth.
TOLERANCE = 0.05

_passed: dict[Case, set[str]] = {}


class WrongResultError(Exception):
    pass


def check_dense(weight: Packed, dtype: torch.dtype, quantize: bool) -> set[str]:
    data, layout = weight

    def attempt(kernel: Kernel, tokens: int) -> None:
        # Small multiples of a static scale, so that rounding them to FP8 loses nothing.
        unit = float(view(data, layout, "input_scale")) if layout.has_input_scale else 1.0
        x = _inputs((tokens, layout.inputs), dtype, unit)
        bias = _inputs((1, layout.rows), dtype, unit)[0] if tokens == TOKENS_WITH_BIAS else None
        out = kernel.run(
            x.to(data.device), data, layout, None if bias is None else bias.to(data.device)
        )
        _compare(out, x, data, layout, bias)

    return _check(Case(data.device, layout, dtype, quantize), DENSE_TOKENS, attempt)


def check_experts(stack: PackedExperts, dtype: torch.dtype, quantize: bool) -> set[str]:
    data, rows = stack.data, stack.table.tolist()

    def attempt(index: int, layout: Layout, kernel: Kernel, tile: int) -> None:
        ours = [expert for expert, (_, its_layout) in enumerate(rows) if its_layout == index]
        # Two choices a token. The largest tile gets many more, as it would in a prompt.
        tokens = MANY_ROUTED_TOKENS if tile == tiling.EXPERT_TILE_TOKENS[-1] else 2
        ids = torch.full((2 * tokens,), -1, dtype=torch.int32)
        ids[[0, 1, -1]] = torch.tensor([ours[-1], ours[0], ours[-1]], dtype=torch.int32)
        x = _inputs((tokens, layout.inputs), dtype)
        out = data.new_empty((len(ids), layout.rows), dtype=dtype)
        routes = sort_routes(ids.to(data.device), len(rows), tile)
        kernel.run(out, x.to(data.device), data, layout, Group(routes, stack.table, index))
        for route in (0, 1, len(ids) - 1):
            _compare(out[route, None], x[route // 2, None], data[rows[ids[route]][0] :], layout)

    names = set()
    for index, layout in enumerate(parse_layouts(stack.layouts)):
        case = Case(data.device, layout, dtype, is_grouped=True)
        names |= _check(case, tiling.EXPERT_TILE_TOKENS, partial(attempt, index, layout))
    return names


@functools.cache
def repack_works(device: torch.device) -> bool:
    def attempt() -> None:
        codes = _inputs((45, 200), torch.int32).cumsum(1).remainder(16).byte()
        sources = (200 - 1 - torch.arange(256, dtype=torch.int32)).clamp(min=-1)
        expected = torch.empty(2, 256 // 8, PANEL_ROWS, dtype=torch.int32)
        write_plane(expected, codes, sources, bits=4)
        words = torch.empty_like(expected, device=device)
        torch.ops.lowbit.cuda_repack_int4(words, codes.to(device), sources.to(device))
        if not torch.equal(words.cpu(), expected):
            raise WrongResultError("its words differ from torch's")

    return _passes(attempt, "CUDA repack", device, "int4")


def _check(case: Case, sizes: Sequence[int], attempt: Callable[[Kernel, int], None]) -> set[str]:
    def passes(kernel: Kernel, size: int) -> bool:
        what = f"{size} {case.dtype} tokens and {case.layout}"
        return _passes(partial(attempt, kernel, size), kernel.name, case.device, what)

    while case not in _passed:
        chosen = {size: table.choose(case, size) for size in sizes}
        failed = next((kernel for size, kernel in chosen.items() if not passes(kernel, size)), None)
        if failed:
            table.strike(case, failed)
        else:
            _passed[case] = {kernel.name for kernel in chosen.values()}
    return _passed[case]


def _passes(attempt: Callable[[], None], name: str, device: torch.device, what: str) -> bool:
    try:
        with torch.cuda.device(device if device.type == "cuda" else -1):
            attempt()
    except torch.OutOfMemoryError:
        raise  # No fault of the kernel's.
    except Exception as error:
        logger.error(
            "lowbit's kernel %r FAILED its self-check on %s and will not be used; the next, slower "
            "one takes over. Please report this. It was given %s, and raised %s: %s",
            *(name, gpu_of(device).name, what, type(error).__name__, error),
        )
        return False
    return True


def _inputs(shape: tuple[int, int], dtype: torch.dtype, unit: float = 1.0) -> Tensor:
    generator = torch.Generator().manual_seed(shape[0])
    return (torch.randint(-2, 3, shape, generator=generator).double() * unit).to(dtype)


def _compare(
    out: Tensor, x: Tensor, data: Tensor, layout: Layout, bias: Tensor | None = None
) -> None:
    limits, x = torch.finfo(x.dtype), x.double()
    for panel in {layout.first_row // PANEL_ROWS, layout.padded_rows // PANEL_ROWS - 1}:
        rows, weight = read_panel(data, layout, panel)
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
