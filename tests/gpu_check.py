"""`make gpu-check`: the GPU tests, compute-sanitizer, and the timings, in under ten minutes.

A GPU is seldom at hand, so every step runs even if one before it fails. Under the emulator this is
a rehearsal, whose own sanitizers take compute-sanitizer's place.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

import torch

IS_REHEARSAL = "LOWBIT_EMULATOR" in os.environ
TOOLS = Path(__file__).resolve().parents[1] / "build" / "gpu-tools"

PYTEST = [
    sys.executable,
    "-m",
    "pytest",
    "-q",
    "--tb=short",
    "--show-capture=no",
    "-p",
    "no:cacheprovider",
]
SANITIZER = ["compute-sanitizer", "--error-exitcode", "1", "--report-api-errors", "no", "--tool"]
SMALL_CASES = [*PYTEST, "-m", "not hardware", "tests/gpu/test_w4a16.py"]
MORE_CASES = [f"tests/gpu/test_{name}.py" for name in ("fp8", "packing", "experts")]
TESTS = [
    *PYTEST,
    "tests/gpu",
    "-p",
    "xdist.plugin",
    "-n",
    str(min(len(os.sched_getaffinity(0)), 12)),
]

# A command, and its seconds.
STEPS = {
    "tests": (TESTS, 170),
    "memcheck": ([*SANITIZER, "memcheck", *SMALL_CASES, *MORE_CASES], 110),
    "racecheck": ([*SANITIZER, "racecheck", "--kernel-name", "kns=w4a16", *SMALL_CASES], 60),
    "timings": ([sys.executable, "-m", "benchmarks.gpu.speed"], 240),
}
REHEARSAL = {
    "tests": (TESTS, None),
    "timings": ([sys.executable, "-m", "tests.emulator.speed"], None),
}


def run(name, command, seconds):
    paths = filter(None, [os.environ.get("PYTHONPATH"), str(TOOLS)])
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    if name == "tests":
        environment["OMP_NUM_THREADS"] = "1"
    if name == "memcheck":  # Or an overrun would stay inside torch's pool.
        environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    start = time.monotonic()
    try:
        subprocess.run(command, env=environment, timeout=seconds, check=True)
    except (OSError, subprocess.SubprocessError) as error:
        return f"FAILED ({type(error).__name__})"
    return f"passed in {time.monotonic() - start:.0f} s"


def main():
    if not IS_REHEARSAL and not torch.cuda.is_available():
        sys.exit("torch finds no GPU. `make gpu-rehearsal` runs what can run without one.")
    steps = REHEARSAL if IS_REHEARSAL else STEPS
    outcomes = {name: run(name, *step) for name, step in steps.items()}
    print("; ".join(f"{name} {outcome}" for name, outcome in outcomes.items()))
    sys.exit(any(outcome.startswith("FAILED") for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
