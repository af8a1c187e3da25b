"""Runs each chosen kernel on the user's GPU before it serves, and strikes out those that fail.

The weight is the real one, so shapes and layouts are those that will serve. Its first and last rows
are compared with a float64 product on the host.
"""

import functools
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from vllm_plugin_lowbit.kernels.gpu import operators, probes, table, tiling
from vllm_plugin_lowbit.kernels.gpu.device import gpu_of
from vllm_plugin_lowbit.kernels.gpu.layout import (
    PANEL_ROWS,
    Layout,
    Packed,
    offsets_of,
    parse_layouts,
    view,
    write_plane,
)
from vllm_plugin_lowbit.kernels.gpu.reference import read_panel
from vllm_plugin_lowbit.kernels.gpu.table import Case, Kernel
from vllm_plugin_lowbit.kernels.gpu.tiling import Group
from vllm_plugin_lowbit.kernels.gpu.triton_kernels.routing import sort_routes
from vllm_plugin_lowbit.kernels.operators import ExpertLayer, PackedExperts

TOKENS_WITH_BIAS = probes.DENSE_TOKENS[2]
MANY_ROUTED_TOKENS = 128

_passed: dict[Case, set[str]] = {}
_passed_alone: set[tuple[str, str]] = set()


def check_dense(weight: Packed, dtype: torch.dtype, quantize: bool) -> set[str]:
    data, layout = weight

    def attempt(kernel: Kernel, tokens: int) -> None:
        # Small multiples of a static scale, so that rounding them to FP8 loses nothing.
        unit = float(view(data, layout, "input_scale")) if layout.has_input_scale else 1.0
        x = probes.inputs((tokens, layout.inputs), dtype, unit)
        bias = (
            probes.inputs((1, layout.rows), dtype, unit)[0] if tokens == TOKENS_WITH_BIAS else None
        )
        out = kernel.run(
            x.to(data.device), data, layout, None if bias is None else bias.to(data.device)
        )
        _compare(out, x, data, layout, bias)

    return _check(Case(data.device, layout, dtype, quantize), probes.DENSE_TOKENS, attempt)


def check_experts(stack: PackedExperts, dtype: torch.dtype, quantize: bool) -> set[str]:
    data, rows = stack.data, stack.table.tolist()

    def attempt(index: int, layout: Layout, kernel: Kernel, tile: int) -> None:
        ours = [expert for expert, (_, its_layout) in enumerate(rows) if its_layout == index]
        # Two choices a token. The largest tile gets many more, as it would in a prompt.
        tokens = MANY_ROUTED_TOKENS if tile == tiling.EXPERT_TILE_TOKENS[-1] else 2
        ids = torch.full((2 * tokens,), -1, dtype=torch.int32)
        ids[[0, 1, -1]] = torch.tensor([ours[-1], ours[0], ours[-1]], dtype=torch.int32)
        x = probes.inputs((tokens, layout.inputs), dtype)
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


def check_lookup(weight: Packed, dtype: torch.dtype) -> None:
    data, layout = weight

    def attempt() -> None:
        limits = torch.finfo(dtype)
        for rows, values in _outer_panels(data, layout):
            found = operators.embedding(rows.flip(0).to(data.device), data, layout, dtype)
            allowed = limits.eps * (values.abs().amax(1, keepdim=True) + limits.smallest_normal)
            is_near = (found.cpu().flip(0) - values).abs() <= allowed
            if not (is_near | (values.abs() > limits.max)).all():
                raise probes.WrongResultError(f"one of the rows {rows[0]} to {rows[-1]} is wrong")

    _insist(attempt, "The embedding lookup", data.device, f"{dtype} and {layout}")


def check_mixture(layer: ExpertLayer, chosen: int, dtype: torch.dtype) -> None:
    """Tries what lies between the products: routing, the nonlinearity and the weighted sum."""
    stacks, device = [stack for stack in layer[:3] if stack], layer.up.data.device

    def values_of(expert: int) -> probes.Expert:
        matrices = []
        for stack in stacks:
            start, index = stack.table[expert].tolist()
            layout = parse_layouts(stack.layouts)[index]
            data = stack.data[start : start + offsets_of(layout).end]
            matrices.append(operators.dequantize(data, layout, torch.float32).cpu().double())
        if layer.biases is None:
            return [(matrix, 0.0) for matrix in matrices]
        biases = layer.biases[expert].cpu().split([len(matrix) for matrix in matrices])
        return list(zip(matrices, biases, strict=True))

    def attempt() -> None:
        here = (layer.up.table[:, 0] >= 0).nonzero()[:, 0].tolist()
        known = {expert: values_of(expert) for expert in {here[0], here[-1]}}
        x = probes.expert_inputs(3, known, dtype)
        routes = probes.routes(len(x), len(layer.up.table), chosen, list(known))
        out = operators.moe(*(each.to(device) for each in (x, *routes)), *layer.arguments())
        probes.compare_mixture(out, x, routes, known, layer.nonlinearity)

    kind = layer.nonlinearity, chosen, dtype, layer.biases is None, layer.up.layouts
    _insist(attempt, "The layer of experts", device, repr(kind))


@functools.cache
def repack_works(device: torch.device) -> bool:
    def attempt() -> None:
        codes = torch.randint(16, (45, 200), generator=torch.Generator().manual_seed(0)).byte()
        sources = (200 - 1 - torch.arange(256, dtype=torch.int32)).clamp(min=-1)
        expected = torch.empty(2, 256 // 8, PANEL_ROWS, dtype=torch.int32)
        write_plane(expected, codes, sources, bits=4)
        words = torch.empty_like(expected, device=device)
        torch.ops.lowbit.cuda_repack_int4(words, codes.to(device), sources.to(device))
        if not torch.equal(words.cpu(), expected):
            raise probes.WrongResultError("its words differ from torch's")

    return probes.passes(attempt, "CUDA repack", device, "int4")


def _check(case: Case, sizes: Sequence[int], attempt: Callable[[Kernel, int], None]) -> set[str]:
    def passes(kernel: Kernel, size: int) -> bool:
        what = f"{size} {case.dtype} tokens and {case.layout}"
        return probes.passes(partial(attempt, kernel, size), kernel.name, case.device, what)

    while case not in _passed:
        chosen = {size: table.choose(case, size) for size in sizes}
        failed = next((kernel for size, kernel in chosen.items() if not passes(kernel, size)), None)
        if failed:
            table.strike(case, failed)
        else:
            _passed[case] = {kernel.name for kernel in chosen.values()}
    return _passed[case]


def _compare(
    out: Tensor, x: Tensor, data: Tensor, layout: Layout, bias: Tensor | None = None
) -> None:
    for rows, weight in _outer_panels(data, layout):
        probes.compare_rows(out, x, rows, weight, bias)


def _outer_panels(data: Tensor, layout: Layout) -> list[tuple[Tensor, Tensor]]:
    panels = {layout.first_row // PANEL_ROWS, layout.padded_rows // PANEL_ROWS - 1}
    return [read_panel(data, layout, panel) for panel in panels]


def _insist(attempt: Callable[[], None], name: str, device: torch.device, what: str) -> None:
    """For the kernels that have no other to take their place."""
    if (name, what) not in _passed_alone and not probes.passes(attempt, name, device, what):
        gpu = gpu_of(device).name
        raise RuntimeError(f"{name} failed lowbit's self-check on {gpu}. The log says how.")
    _passed_alone.add((name, what))
