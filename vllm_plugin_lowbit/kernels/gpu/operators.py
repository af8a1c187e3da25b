"""torch.ops.lowbit on a GPU: the arguments are checked, and the table chooses the kernel.

Nothing here reads a tensor's values on the host, so all of it can be captured in a CUDA graph.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_plugin_lowbit.kernels.gpu import cublas, table, tiling
from vllm_plugin_lowbit.kernels.gpu.device import gpu_of
from vllm_plugin_lowbit.kernels.gpu.layout import Layout, offsets_of, parse_layouts
from vllm_plugin_lowbit.kernels.gpu.tiling import Group, Routes
from vllm_plugin_lowbit.kernels.gpu.triton_kernels import dequantization, mixture, routing
from vllm_plugin_lowbit.kernels.nonlinearities import NONLINEARITIES
from vllm_plugin_lowbit.kernels.operators import ExpertLayer, PackedExperts, shape_of
from vllm_plugin_lowbit.weight import FLOAT_DTYPES, ceil_div


def linear(
    x: Tensor,
    packed: Tensor,
    fields: Sequence[int],
    bias: Tensor | None,
    quantize_activations: bool,
) -> Tensor:
    layout = _layout_of(packed, fields)
    _check_inputs(x, layout.inputs)
    if bias is not None:
        _require_float(bias.dtype, "bias")
        _require(bias.numel() == layout.rows, f"bias must have {layout.rows} elements")
        _require(bias.is_contiguous(), "bias must be contiguous")
        bias = bias.view(-1)
    if len(x) == 0:
        return x.new_empty(0, layout.rows)
    case = table.Case(x.device, layout, x.dtype, quantize_activations)
    return table.choose(case, len(x)).run(x, packed, layout, bias)


def linear_grad_input(grad: Tensor, packed: Tensor, fields: Sequence[int]) -> Tensor:
    layout = _layout_of(packed, fields)
    _require(grad.shape[1:] == (layout.rows,), f"grad must be a matrix of {layout.rows} columns")
    _require_float(grad.dtype, "grad")
    out = grad.new_empty(len(grad), layout.inputs)  # With `out`, autocast leaves the dtype alone.
    total = torch.zeros_like(out, dtype=torch.float32)
    for rows in cublas.row_runs(layout):
        weight = dequantization.input_columns(packed, layout, grad.dtype, rows)
        total += torch.mm(grad[:, rows.start : rows.stop], weight, out=out)
    return out.copy_(total)


def dequantize(packed: Tensor, fields: Sequence[int], dtype: torch.dtype) -> Tensor:
    _require_float(dtype, "dtype")
    layout = _layout_of(packed, fields)
    return dequantization.input_columns(packed, layout, dtype, range(layout.rows))


def embedding(ids: Tensor, packed: Tensor, fields: Sequence[int], dtype: torch.dtype) -> Tensor:
    _require_float(dtype, "dtype")
    _require(ids.dtype == torch.int64 and ids.is_contiguous(), "ids must be contiguous int64")
    return dequantization.input_columns(packed, _layout_of(packed, fields), dtype, ids.view(-1))


def moe(x: Tensor, weights: Tensor, ids: Tensor, *rest: object) -> Tensor:
    gate, up, down, nonlinearity, _, biases = layer = ExpertLayer.of(rest)
    experts, (inner, hidden) = len(up.table), shape_of(up.layouts)
    _check_inputs(x, hidden)
    _require(ids.dim() == 2 and len(ids) == len(x), "topk_ids must have a row for each token")
    _require(weights.shape == ids.shape, "topk_weights must have the shape of topk_ids")
    _require(ids.is_contiguous() and weights.is_contiguous(), "the routes must be contiguous")
    _require(nonlinearity in NONLINEARITIES, f"unknown nonlinearity {nonlinearity}")
    _require(gate is not None or nonlinearity != "clamped_swiglu", "clamped_swiglu needs a gate")
    sizes = (inner if gate else 0, inner, hidden)
    fits = biases is None or biases.shape == (experts, sum(sizes))
    _require(fits, f"biases must have a row for each expert, and {sum(sizes)} columns")
    if ids.numel() == 0:
        return torch.zeros_like(x, memory_format=torch.contiguous_format)
    routes = routing.sort_routes(
        ids.view(-1), experts, tiling.expert_tile_tokens(ids.numel(), experts)
    )
    of_gate, of_up, of_down = (None,) * 3 if biases is None else biases.split(sizes, 1)
    activated = mixture.activate(
        _project(x, routes, (experts, inner), of_up, up),
        _project(x, routes, (experts, inner), of_gate, gate) if gate else None,
        nonlinearity,
    )
    results = _project(activated, routes, (experts, hidden), of_down, down)
    return mixture.combine(results, weights, ids, layer)


def _project(
    x: Tensor,
    routes: Routes,
    experts_and_rows: tuple[int, int],
    biases: Tensor | None,
    stack: PackedExperts,
) -> Tensor:
    """A row for each route. Those of absent experts stay unwritten."""
    (experts, rows), data = experts_and_rows, stack.data
    out = x.new_empty(len(routes.ids), rows)
    _require(
        _is_array(stack.table, torch.int64, 2) and stack.table.shape[1] == 2,
        "the experts' table must be contiguous int64 pairs",
    )
    for index, layout in enumerate(parse_layouts(stack.layouts)):
        is_whole = _is_array(data, torch.uint8, 1) and len(data) >= offsets_of(layout).end
        _require(is_whole, "the experts' data must hold their bytes")
        _require(
            (len(stack.table), layout.rows, layout.inputs) == (experts, rows, x.shape[1]),
            "the projections of the experts do not fit each other",
        )
        kernel = table.choose(table.Case(x.device, layout, x.dtype, is_grouped=True), len(x))
        kernel.run(out, x, data, layout, Group(routes, stack.table, index))
    return out if biases is None else out.add_(biases[routes.ids.clamp(0, len(biases) - 1)])


def dequant_int4(qweight: Tensor, scales: Tensor, zeros: Tensor | None, signed: bool) -> Tensor:
    are_stacks = qweight.dim() == scales.dim() == 3
    _require(are_stacks, "qweight must be [E, N, K / 2] and scales [E, N, groups]")
    (experts, rows, pairs), groups = qweight.shape, scales.shape[2]
    if gpu_of(qweight.device).has_library:
        out = scales.new_empty((experts, rows, 2 * pairs))
        torch.ops.lowbit.cuda_dequantize_plain.default(
            out.flatten(0, 1), qweight, scales, zeros, signed
        )
        return out
    # Without the library nothing has checked the arguments. The views check some of them.
    fits = scales.shape[:2] == (experts, rows) and groups > 0
    _require(fits, f"scales must be [{experts}, {rows}, groups]")
    _require(zeros is None or not signed, "signed codes have no zero point, so zeros must be None")
    codes = _halves(qweight ^ 0x88 if signed else qweight, 2)  # Two's complement, plus 8.
    values = codes.view(experts, rows, groups, 2 * pairs // groups).float()
    zeros = None if zeros is None else zeros.view(experts, ceil_div(rows, 2), groups, 1)
    values -= 8 if zeros is None else _halves(zeros, 1)[:, :rows]
    return values.mul_(scales[..., None]).to(scales.dtype).flatten(2)


def _halves(pairs: Tensor, dim: int) -> Tensor:
    _require(pairs.dtype == torch.uint8, "qweight and zeros must be uint8")
    return torch.stack([pairs & 15, pairs >> 4], dim + 1).flatten(dim, dim + 1)


def _layout_of(packed: Tensor, fields: Sequence[int]) -> Layout:
    (layout,) = parse_layouts(fields)
    size = offsets_of(layout).end
    _require(
        _is_array(packed, torch.uint8, 1) and len(packed) == size, f"packed must have {size} bytes"
    )
    return layout


def _is_array(tensor: Tensor, dtype: torch.dtype, dimensions: int) -> bool:
    return (tensor.dtype, tensor.dim()) == (dtype, dimensions) and tensor.is_contiguous()


def _check_inputs(x: Tensor, columns: int) -> None:
    _require(x.shape[1:] == (columns,), f"x must be a matrix of {columns} columns")
    _require(x.stride(1) == 1 or columns == 1, "x must be contiguous in its last dimension")
    _require_float(x.dtype, "x")


def _require_float(dtype: torch.dtype, name: str) -> None:
    _require(dtype in FLOAT_DTYPES, f"{name} must be float32, float16 or bfloat16, not {dtype}")


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise RuntimeError(message)  # As the CPU's operators do.


OPERATORS: dict[str, Callable[..., Tensor]] = {
    "linear": linear,
    "linear_grad_input": linear_grad_input,
    "dequantize": dequantize,
    "embedding": embedding,
    "moe": moe,
    "dequant_int4": dequant_int4,
}


def implement(dispatch_key: str) -> torch.library.Library:
    """The implementations last as long as the result."""
    library = torch.library.Library("lowbit", "IMPL")
    for name, operator in OPERATORS.items():
        library.impl(name, partial(_on_its_device, operator), dispatch_key, allow_override=True)
    return library


def _on_its_device(operator: Callable[..., Tensor], *arguments: Any) -> Tensor:
    devices = {value.device for value in arguments if isinstance(value, Tensor)}
    _require(len(devices) == 1, "all tensors must be on one GPU")
    # Triton launches on the current device. Autograd must not follow what runs inside.
    with torch.cuda.device_of(arguments[0]), torch.no_grad():
        return operator(*arguments)
