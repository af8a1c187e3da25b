"""The most that this machine can read and multiply, and how much of it a model's rate takes."""

import math
import subprocess
from pathlib import Path
from typing import NamedTuple

from benchmarks.serving.workloads import Workload
from vllm_plugin_lowbit.checkpoint.gguf.container import Container
from vllm_plugin_lowbit.host import usable_cores
from vllm_plugin_lowbit.kernels.cpu.library import native

ROOT = Path(__file__).resolve().parents[2]
PROBE = ROOT / "build" / "ceilings"


class Ceilings(NamedTuple):
    bytes_a_second: float
    operations_a_second: float


def build_probe() -> None:
    isa = native.active_isa()
    flags = ["-std=c++20", "-O2", "-march=native", "-pthread", f"-I{ROOT / 'csrc'}"]
    flags += [f"-DLOWBIT_ISA={isa}", f'-DLOWBIT_ISA_HEADER="cpu/isa/{isa}.h"']
    PROBE.parent.mkdir(exist_ok=True)
    subprocess.run(["c++", *flags, Path(__file__).with_suffix(".cpp"), "-o", PROBE], check=True)


def measure_ceilings() -> Ceilings:
    report = subprocess.check_output([PROBE, str(usable_cores())], text=True)
    return Ceilings(*map(float, report.split()))


class Cost:
    """What a token takes in a model's matrices. Attention is left out."""

    def __init__(self, model: Path) -> None:
        file = Container(model)
        tensors = file.tensors
        used = next((n for key, n in file.metadata.items() if key.endswith("expert_used_count")), 0)
        layers = [
            (tensor, used / tensor.shape[0] if "_exps" in name else 1)
            for name, tensor in tensors.items()
            if name.startswith("blk.")
        ]
        head = tensors.get("output.weight", tensors["token_embd.weight"])
        self._bytes = sum(tensor.data.numel() * share for tensor, share in (*layers, (head, 1)))
        self._layer_operations = 2 * sum(math.prod(each.shape) * share for each, share in layers)
        self._head_operations = 2 * math.prod(head.shape)

    def share(self, workload: Workload, rate: float, ceilings: Ceilings) -> str:
        if workload.steps and workload.sequences == 1:
            return f"{rate * self._bytes / ceilings.bytes_a_second:.0%} of bandwidth"
        operations = self._layer_operations + self._head_operations * bool(workload.steps)
        return f"{rate * operations / ceilings.operations_a_second:.0%} of int8 peak"
