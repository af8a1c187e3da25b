"""Times AWQ's scheme beside Q4_0's on Llama-3.2-1B's quantized layers.

python -m benchmarks.schemes
"""

import torch
from rich.console import Console
from rich.table import Table

from benchmarks.measure import int4_weight, machine, run_all, time_in_turns
from benchmarks.shapes import LLAMA_1B
from vllm_plugin_lowbit import kernels

LAYERS, ROUNDS = 8, 11
SCHEMES = {"AWQ, groups of 128": (128, False), "Q4_0": (32, True)}


def main() -> None:
    torch.set_num_threads(1)
    weights = {
        name: [int4_weight(*shape, *scheme) for shape in LLAMA_1B]
        for name, scheme in SCHEMES.items()
    }
    layers = {name: [] for name in SCHEMES}
    for _ in range(LAYERS):  # In turns too, since some memory is faster than other memory.
        for name in SCHEMES:
            layers[name] += map(kernels.pack, weights[name])
    elements = LAYERS * sum(rows * columns for rows, columns in LLAMA_1B)
    table = Table("tokens", *(f"{name} GOP/s" for name in SCHEMES), "ratio", title=machine())
    for tokens in (1, 32, 512):
        inputs = [torch.randn(tokens, columns) for _, columns in LLAMA_1B] * LAYERS
        passes = {name: run_all(kernels.linear, inputs, each) for name, each in layers.items()}
        awq, q4_0 = (2e-9 * tokens * elements / s for s in time_in_turns(passes, ROUNDS).values())
        table.add_row(str(tokens), f"{awq:.0f}", f"{q4_0:.0f}", f"{awq / q4_0:.2f}x")
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
