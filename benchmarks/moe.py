"""Times `kernels.moe` on a layer of Qwen3-30B-A3B's shape beside the dense kernel, in int4.

    python -m benchmarks.moe

Both read far more than the cache holds: each call routes to other experts.
"""

import torch
from rich.console import Console
from rich.table import Table

from benchmarks.measure import int4_weight, machine, run_all, time_in_turns
from benchmarks.shapes import LLAMA_8B
from vllm_plugin_lowbit import kernels

EXPERTS, CHOSEN, HIDDEN, INNER = 128, 8, 2048, 768
ROUNDS = 9


def main() -> None:
    shapes = [(INNER, HIDDEN), (INNER, HIDDEN), (HIDDEN, INNER)]
    expert = [kernels.pack(int4_weight(*shape)) for shape in shapes]
    stacks = [kernels.stack([projection] * EXPERTS) for projection in expert]
    expert_bytes = sum(projection.data.numel() for projection in expert)
    dense = [kernels.pack(weight) for weight in [int4_weight(*shape) for shape in LLAMA_8B] * 3]
    dense_bytes = sum(weight.data.numel() for weight in dense)
    dense_elements = sum(weight.out_features * weight.in_features for weight in dense)

    def layer(x: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        return kernels.moe(x, *stacks, torch.ones(ids.shape), ids)

    columns = ("experts GB/s", "dense GB/s", "experts GOP/s", "dense GOP/s")
    table = Table("tokens", *columns, "bytes a second vs dense", title=machine())
    for tokens in (1, 32, 512):
        if tokens == 1:
            routes = torch.randperm(EXPERTS).view(-1, 1, CHOSEN).unbind()
        else:
            routes = [torch.rand(tokens, EXPERTS).topk(CHOSEN).indices]
        inputs = [torch.randn(tokens, weight.in_features) for weight in dense]
        passes = {
            "experts": run_all(layer, [torch.randn(tokens, HIDDEN)] * len(routes), routes),
            "dense": run_all(kernels.linear, inputs, dense),
        }
        seconds = time_in_turns(passes, ROUNDS)
        read = {
            "experts": sum(len(ids.unique()) for ids in routes) * expert_bytes,
            "dense": dense_bytes,
        }
        elements = {"experts": len(routes) * CHOSEN * 3 * HIDDEN * INNER, "dense": dense_elements}
        rates = {name: read[name] / seconds[name] for name in passes}
        table.add_row(
            str(tokens),
            *(f"{rates[name] / 1e9:.1f}" for name in passes),
            *(f"{2 * tokens * elements[name] / seconds[name] / 1e9:.0f}" for name in passes),
            f"{rates['experts'] / rates['dense']:.0%}" if tokens == 1 else "",
        )
    Console(width=140).print(table)


if __name__ == "__main__":
    main()
