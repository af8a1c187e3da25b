"""`make gpu-smoke`: the engine with and without the plugin, and then its tests."""

import importlib.util
import os
import subprocess
import sys

from tests.gpu_smoke.pack import ROOT, unpack

environment = dict(os.environ, PYTHONUNBUFFERED="1")
if not importlib.util.find_spec("vllm"):
    # With another torch than its own, vLLM runs but cannot compile.
    environment |= {"PYTHONPATH": f"{ROOT}{os.pathsep}{unpack()}", "LOWBIT_SMOKE_EAGER": "1"}
workers = str(min(len(os.sched_getaffinity(0)), 8))
tests = "pytest", "-q", "--tb=short", "-n", workers, "tests/gpu_smoke/test_engine.py", *sys.argv[1:]
commands = ("tests.gpu_smoke.compare",), tests
statuses = [subprocess.call([sys.executable, "-m", *each], env=environment) for each in commands]
sys.exit(any(statuses))
