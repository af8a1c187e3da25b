"""Spares work in the rest of vLLM's import, once that has asked for our CPU platform."""

import gc
import multiprocessing
import os
import sys
from pathlib import Path
from typing import Any

START_METHOD = "VLLM_WORKER_MULTIPROC_METHOD"
MAY_CHOOSE_START = START_METHOD not in os.environ  # vLLM's command is about to set it.
# vLLM or torch imports these if it finds them, whatever the platform.
GPU_LIBRARIES = ("b12x", "triton_kernels", "vllm.third_party.triton_kernels")
COMMANDS = (["vllm", "serve"], ["lowbit", "serve"], ["lowbit", "run"])

_is_command = [Path(sys.argv[0]).name, *sys.argv[1:2]] in COMMANDS
_pauses_collector = (
    _is_command and gc.isenabled() and multiprocessing.current_process().name == "MainProcess"
)


def before_imports() -> None:
    modules: dict[str, Any] = sys.modules
    for name in GPU_LIBRARIES:
        modules.setdefault(name, None)
    if _is_command:  # Another program may want Triton.
        modules.setdefault("triton", None)
        # Once torch has looked for a GPU, vLLM would not let a fork of this process fork again.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if _pauses_collector:
        gc.disable()  # Nearly all that an import makes is kept, so looking through it is in vain.


def after_imports() -> None:
    if _pauses_collector and not gc.isenabled():
        gc.freeze()
        gc.enable()
