"""Times `kernels.linear` beside ONNX Runtime and torch on Llama-8B's shapes.

    python -m benchmarks.linear [--group 128] [--tokens 1 8 32 512]

A pass multiplies the four fused matrices of each of several layers, which together are far larger
than the cache. The engines take turns, and each figure is the median of the rounds.
"""

import argparse
import operator
from collections.abc import Callable

import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper
from rich.console import Console
from rich.table import Table

from benchmarks.measure import (
    bandwidth_probe,
    int4_weight,
    machine,
    run_all,
    time_in_turns,
)
from benchmarks.shapes import LLAMA_8B
from vllm_plugin_lowbit import QuantizedWeight, kernels
from vllm_plugin_lowbit.host import usable_cores
from vllm_plugin_lowbit.weight import Grid

LAYERS = 4

Product = Callable[[torch.Tensor], object]


def lowbit(weight: QuantizedWeight) -> Product:
    packed = kernels.pack(weight)
    return lambda x: kernels.linear(x, packed)


def onnx_runtime(weight: QuantizedWeight) -> Product:
    """MatMulNBits at accuracy level 4, which also rounds the activations to int8."""

    def nibbles(codes: torch.Tensor) -> np.ndarray:
        return (codes[:, 0::2] | codes[:, 1::2] << 4).numpy()

    rows, columns = weight.codes.shape
    (scales,) = weight.scales
    constants = {
        "codes": nibbles(weight.codes).reshape(rows, -1, scales.columns // 2),
        "scales": scales.values.float().numpy(),
    }
    if isinstance(weight.zero, Grid):
        constants["zeros"] = nibbles(weight.zero.values)
    attributes = {"K": columns, "N": rows, "bits": 4, "block_size": scales.columns}
    node = helper.make_node(
        "MatMulNBits",
        ["x", *constants],
        ["y"],
        domain="com.microsoft",
        accuracy_level=4,
        **attributes,
    )
    graph = helper.make_graph(
        [node],
        "linear",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["tokens", columns])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["tokens", rows])],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    operators = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=operators, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.use_per_session_threads = False  # Many pools would spin on each other's cores.
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda x: session.run(None, {"x": x.numpy()})[0]


def torch_int4(weight: QuantizedWeight) -> Product:
    """torch's own CPU kernel, in bf16, the dtype that it is fast in."""
    (scales,) = weight.scales
    zeros = weight.zero.values.float() if isinstance(weight.zero, Grid) else weight.zero
    offsets = (8 - zeros) * scales.values.float()
    pairs = torch.stack([scales.values.float().T, offsets.T], dim=-1).bfloat16().contiguous()
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(weight.codes.int(), 1)
    multiply = torch.ops.aten._weight_int4pack_mm_for_cpu
    return lambda x: multiply(x.bfloat16(), packed, scales.columns, pairs)


ENGINES = {"lowbit": lowbit, "ONNX Runtime": onnx_runtime, "torch": torch_int4}


def check_agreement(product: Product, weight: QuantizedWeight) -> None:
    x = torch.randn(3, weight.in_features)
    expected = x @ weight.dequantize().T
    error = (torch.as_tensor(product(x)).float() - expected).norm() / expected.norm()
    if not error < 0.02:
        raise SystemExit(f"An engine's result is off by {error:.1%}, so its time means nothing.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--group", type=int, default=128, choices=(32, 64, 128))
    parser.add_argument("--symmetric", action="store_true")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 8, 32, 512])
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    torch.set_num_threads(usable_cores())
    onnxruntime.set_global_thread_pool_sizes(usable_cores(), 1)

    weights = [int4_weight(*shape, arguments.group, arguments.symmetric) for shape in LLAMA_8B]
    products = {name: [build(w) for w in weights * LAYERS] for name, build in ENGINES.items()}
    for built in products.values():
        check_agreement(built[0], weights[0])
    packed_bytes = LAYERS * sum(kernels.pack(weight).data.numel() for weight in weights)
    elements = LAYERS * sum(weight.codes.numel() for weight in weights)
    probe, probe_bytes = bandwidth_probe()

    table = Table("tokens", *(f"{name} GOP/s" for name in ENGINES), "vs ONNX Runtime", "vs torch")
    table.add_column("lowbit GB/s")
    table.add_column("of bandwidth")
    for tokens in arguments.tokens:
        inputs = [torch.randn(tokens, weight.in_features) for weight in weights] * LAYERS
        passes = {name: run_all(operator.call, built, inputs) for name, built in products.items()}
        seconds = time_in_turns({"memory": probe} | passes, arguments.rounds)
        ours, streamed = seconds["lowbit"], packed_bytes / seconds["lowbit"]
        bandwidth = probe_bytes / seconds["memory"]
        table.add_row(
            str(tokens),
            *(f"{2 * tokens * elements / seconds[name] / 1e9:.0f}" for name in ENGINES),
            f"{seconds['ONNX Runtime'] / ours:.2f}x",
            f"{seconds['torch'] / ours:.2f}x",
            f"{streamed / 1e9:.1f}",
            f"{streamed / bandwidth:.0%} of {bandwidth / 1e9:.1f}",
        )
    table.title = f"{weights[0].scheme}; {machine()}"
    Console(width=140).print(table)


if __name__ == "__main__":
    main()
