"""llama.cpp and ik_llama.cpp, through their own benchmark programs."""

import json
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.serving.workloads import Workload
from vllm_plugin_lowbit.host import usable_cores


class Flags(NamedTuple):
    """One setting, as each of the two programs spells it."""

    bench: str
    batched: str


# -pps computes one prompt and copies it. In ik_llama.cpp the sequences would then share it.
SETTINGS = {
    "llama.cpp": [Flags("-fa 1", "-fa on -pps"), Flags("-fa 0", "-fa off -pps")],
    "ik_llama.cpp": [Flags("-mmp 0 -rtr 0", "--no-mmap"), Flags("-mmp 0 -rtr 1", "-rtr")],
}
DECODE_RATE_COLUMN = 8


class Peer:
    def __init__(self, name: str, programs: Path, model: Path) -> None:
        self.name = name
        self.best_flags: dict[Workload, Flags] = {}
        self._programs, self._model = programs.absolute(), model.absolute()

    def knows_the_model(self) -> bool:
        done = self._start("llama-bench", "-p 1 -n 0 -r 1 -v")
        return "unknown model architecture" not in done.stdout + done.stderr

    def measure(self, workload: Workload) -> float:
        """The first call tries every setting, and later ones keep to the fastest."""
        known = self.best_flags.get(workload)
        tried = [known] if known else SETTINGS[self.name]
        rate, self.best_flags[workload] = max((self._rate(workload, each), each) for each in tried)
        return rate

    def _rate(self, workload: Workload, flags: Flags) -> float:
        _, prompt, sequences, steps = workload
        if not (prompt and steps):
            report = self._run("llama-bench", f"{flags.bench} -p {prompt} -n {steps} -r 1 -o json")
            return json.loads(report)[0]["avg_ts"]
        context = sequences * 256 + prompt // 256 * 256
        sizes = f"-c {context} -npp {prompt} -ntg {steps} -npl {sequences}"
        report = self._run("llama-batched-bench", f"{flags.batched} {sizes}")
        row = [line for line in report.splitlines() if line.startswith("|")][-1]
        return float(row.split("|")[DECODE_RATE_COLUMN])

    def _start(self, program: str, flags: str) -> subprocess.CompletedProcess[str]:
        command = [self._programs / program, "-m", self._model, "-t", str(usable_cores())]
        with tempfile.TemporaryDirectory() as folder:  # A peer may write a log where it runs.
            return subprocess.run(
                [*command, *flags.split()], capture_output=True, errors="replace", cwd=folder
            )

    def _run(self, program: str, flags: str) -> str:
        if (done := self._start(program, flags)).returncode and "-pps" in flags:
            return self._run(program, flags.replace("-pps", ""))  # It fails on a recurrent state.
        if done.returncode:
            raise SystemExit(f"{done.args[0]} failed:\n{done.stderr[-2000:]}")
        # ik_llama.cpp prints its table among its logs.
        return done.stdout if program == "llama-bench" else done.stdout + done.stderr
