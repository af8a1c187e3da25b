"""Times `kernels.linear` on block FP8 beside torch's fp32 matmul, on Llama-8B's shapes.

python -m benchmarks.fp8
"""

import torch
from rich.console import Console
from rich.table import Table

from benchmarks.measure import bandwidth_probe, machine, run_all, time_in_turns
from benchmarks.shapes import LLAMA_8B
from vllm_plugin_lowbit import QuantizedWeight, kernels
from vllm_plugin_lowbit.host import usable_cores
from vllm_plugin_lowbit.weight import Grid

LAYERS = 2
ROUNDS = 7


def block_fp8(rows: int, columns: int) -> QuantizedWeight:
    scales = Grid(torch.rand(rows // 128, columns // 128) + 1, 128, 128)
    return QuantizedWeight(torch.randn(rows, columns).to(torch.float8_e4m3fn), scales=(scales,))


def main() -> None:
    torch.set_num_threads(usable_cores())
    weights = [block_fp8(*shape) for shape in LLAMA_8B] * LAYERS
    packed = [kernels.pack(weight) for weight in weights]
    dense = [kernels.dequantize(weight) for weight in packed]
    packed_bytes = sum(weight.data.numel() for weight in packed)
    elements = sum(weight.numel() for weight in dense)
    probe, probe_bytes = bandwidth_probe()

    columns = ("lowbit GFLOP/s", "torch fp32 GFLOP/s", "vs torch", "lowbit GB/s", "of bandwidth")
    table = Table("tokens", *columns, title=f"{weights[0].scheme}; {machine()}")
    for tokens in (1, 512):
        inputs = [torch.randn(tokens, weight.in_features) for weight in weights]
        passes = {
            "lowbit": run_all(kernels.linear, inputs, packed),
            "memory": probe,
            "torch": run_all(torch.nn.functional.linear, inputs, dense),
        }
        seconds = time_in_turns(passes, ROUNDS)
        streamed, bandwidth = packed_bytes / seconds["lowbit"], probe_bytes / seconds["memory"]
        table.add_row(
            str(tokens),
            *(f"{2 * tokens * elements / seconds[name] / 1e9:.0f}" for name in ("lowbit", "torch")),
            f"{seconds['torch'] / seconds['lowbit']:.2f}x",
            f"{streamed / 1e9:.1f}",
            f"{streamed / bandwidth:.0%} of {bandwidth / 1e9:.1f}",
        )
    Console(width=140).print(table)


if __name__ == "__main__":
    main()
