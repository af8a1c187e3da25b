"""A new environment outside the checkout serves a real model.

The wheel is checked with the other slow tests, without the GPU's libraries. The other ways and
Pythons each compile everything again, and so run only on request:
LOWBIT_INSTALL="sdist:python3.12 git:python3.13".
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.building import ROOT
from tests.support.chat_model import MODEL
from tests.support.server import PROGRAMS, serve

pytestmark = pytest.mark.slow

WAYS = os.environ.get("LOWBIT_INSTALL", f"wheel:{sys.executable}").split()


def uv(*arguments):
    settings = {"UV_SYSTEM_CERTS": "1", "LOWBIT_CUDA": "0"}
    subprocess.run([PROGRAMS / "uv", *arguments], env=os.environ | settings, check=True)


def package(way, python, folder):
    if way == "git":
        return f"git+{ROOT.as_uri()}"
    if (way, python) == ("wheel", sys.executable):
        subprocess.run(["make", "wheel", f"WHEELS={folder}", "LOWBIT_CUDA=0"], cwd=ROOT, check=True)
        (built,) = folder.glob("vllm_plugin_lowbit-*-manylinux_*.whl")
        return built
    uv("build", f"--{way}", "--python", python, "--out-dir", folder, ROOT)
    (built,) = folder.glob("vllm_plugin_lowbit-*")
    return built


@pytest.mark.parametrize("way_and_python", WAYS, ids=lambda each: each.partition(":")[0])
def test_the_main_job_runs_without_a_compiler(tmp_path, way_and_python):
    (way, python), programs = way_and_python.split(":"), tmp_path / "env" / "bin"
    uv("venv", "--python", python, programs.parent)
    slim = ["--excludes", ROOT / "cpu-excludes.txt"] * (way == "wheel")
    uv("pip", "install", "--python", programs / "python", *slim, package(way, python, tmp_path))
    hidden = ("PYTHONPATH", "VIRTUAL_ENV", "CC", "CXX")
    environment = {name: value for name, value in os.environ.items() if name not in hidden}
    apart = {"cwd": tmp_path, "env": environment | {"PATH": str(programs)}}
    where = [programs / "python", "-c", "import vllm_plugin_lowbit as p; print(p.__file__)"]
    assert tmp_path in Path(subprocess.check_output(where, text=True, **apart)).parents
    for command in (["doctor"], ["inspect", MODEL]):
        subprocess.run([programs / "lowbit", *command], check=True, **apart)
    with serve(MODEL, tmp_path / "log", programs=programs, **apart) as client:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        options = {"temperature": 0.1, "top_p": 0.5, "frequency_penalty": 0.1, "max_tokens": 20}
        answer = client.chat.completions.create(model=MODEL, messages=question, **options)
    assert "Paris" in answer.choices[0].message.content
