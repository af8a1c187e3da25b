"""`make gpu-check`: the GPU tests, compute-sanitizer, and the timings, in under ten minutes.

A GPU is seldom at hand, so every step runs even if one before it fails. Under the emulator this is
a rehearsal, whose own sanitizers take compute-sanitizer's place.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

IS_REHEARSAL = "LOWBIT_EMULATOR" in os.environ
BUILD = Path(__file__).resolve().parents[1] / "build"
TOOLS, LOGS = BUILD / "gpu-tools", Path(os.environ.get("OUT") or BUILD / "gpu-check")
GRACE_SECONDS = 4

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
    "tests": (TESTS, 165),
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
    start, log = time.monotonic(), LOGS / f"{name}.log"
    with log.open("w") as output:
        try:
            step = subprocess.Popen(
                command, env=environment, stdout=output, stderr=output, start_new_session=True
            )
        except OSError as error:
            return f"FAILED ({error})"
    has_passed = finish(step, seconds)
    printed = log.read_text(errors="replace").strip()
    outcome = f"{'passed' if has_passed else 'FAILED'} in {time.monotonic() - start:.0f} s"
    if name == "timings" or not has_passed:
        print(printed, flush=True)
        return outcome
    return f"{outcome}: {printed.splitlines()[-1]}"


def finish(step, seconds):
    """A late step is interrupted first, so that it prints what it has found."""
    try:
        return step.wait(seconds) == 0
    except subprocess.TimeoutExpired:
        os.killpg(step.pid, signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            step.wait(GRACE_SECONDS)
        return False
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(step.pid, signal.SIGKILL)


def main():
    if not IS_REHEARSAL and not torch.cuda.is_available():
        sys.exit("torch finds no GPU. `make gpu-rehearsal` runs what can run without one.")
    LOGS.mkdir(parents=True, exist_ok=True)
    steps = REHEARSAL if IS_REHEARSAL else STEPS
    outcomes = {name: run(name, *step) for name, step in steps.items()}
    print(*(f"{name} {outcome}" for name, outcome in outcomes.items()), sep="\n")
    sys.exit(any(outcome.startswith("FAILED") for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
