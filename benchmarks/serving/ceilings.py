"""The most that this machine can read and multiply, and how much of it a model's rate takes."""

import math
import subprocess
from pathlib import Path
from typing import NamedTuple

from benchmarks.serving.workloads import Workload
from vllm_plugin_lowbit.checkpoint.gguf.container import Container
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
    report = subprocess.check_output([PROBE, str(native.thread_count())], text=True)
    return Ceilings(*map(float, report.split()))


class Cost:
    """What a token of a dense model takes in its matrices. Attention is left out."""

    def __init__(self, model: Path) -> None:
        tensors = Container(model).tensors
        layers = [tensor for name, tensor in tensors.items() if name.startswith("blk.")]
        head = tensors.get("output.weight", tensors["token_embd.weight"])
        self._bytes = sum(tensor.data.numel() for tensor in (*layers, head))
        self._layer_operations = 2 * sum(math.prod(tensor.shape) for tensor in layers)
        self._head_operations = 2 * math.prod(head.shape)

    def share(self, workload: Workload, rate: float, ceilings: Ceilings) -> str:
        if workload.steps and workload.sequences == 1:
            return f"{rate * self._bytes / ceilings.bytes_a_second:.0%} of bandwidth"
        operations = self._layer_operations + self._head_operations * bool(workload.steps)
        return f"{rate * operations / ceilings.operations_a_second:.0%} of int8 peak"
