"""`lowbit doctor`: will the plugin work here?"""

import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

from vllm_plugin_lowbit import installation
from vllm_plugin_lowbit.serving.seams import SEAMS


class Check(NamedTuple):
    finding: str
    problem: str | None = None  # With its fix.


def examine() -> dict[str, Any]:
    """The seams are tried only if all else is sound, since any other fault would fail them too."""
    checks, seams = [*_set_up(), *_devices()], []
    if not any(check.problem for check in checks):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            seams = process.submit(_try_seams).result()
        checks += [Check(row["module"], row["problem"]) for row in seams if _stops_a_start(row)]
    is_ok = not any(check.problem for check in checks)
    return {"ok": is_ok, "checks": [check._asdict() for check in checks], "seams": seams}


def _stops_a_start(row: dict[str, Any]) -> bool:
    return row["required"] and row["problem"] is not None


def _try_seams() -> list[dict[str, Any]]:
    """In a process of its own, since that imports most of vLLM and registers our classes."""
    os.environ.update(VLLM_LOGGING_LEVEL="ERROR", VLLM_LOGGING_STREAM="ext://sys.stderr")
    return [
        {"process": process.value, **seam.describe()}
        for process, rows in SEAMS.items()
        for seam in rows
    ]


def _set_up() -> Iterator[Check]:
    remark = ", which is not tested" if installation.is_untested_vllm() else ""
    vllm = f"vLLM {installation.version_of('vllm')}{remark}"
    yield Check(vllm, installation.vllm_version_problem())
    yield Check(f"torch {installation.version_of('torch')}", installation.torch_version_problem())
    for group in installation.ENTRY_POINT_GROUPS:
        yield Check(f"the entry point in {group} loads", installation.entry_point_problem(group))
    yield Check(_setting("VLLM_PLUGINS"), installation.plugin_list_problem())
    yield Check(_setting("VLLM_TARGET_DEVICE"), installation.target_device_problem())


def _setting(variable: str) -> str:
    return f"{variable} is {os.environ[variable]!r}" if variable in os.environ else f"no {variable}"


def _devices() -> Iterator[Check]:
    try:
        import torch
    except (ImportError, OSError) as error:
        yield Check(
            "torch loads", f"torch did not load ({error}). Reinstall vLLM, which brings it."
        )
        return
    yield from _device("CPU kernels", "cpu", "Try a lower LOWBIT_ISA, such as generic.")
    for index in range(torch.cuda.device_count()):
        yield from _device(f"GPU {index}", f"cuda:{index}", "Try installing with LOWBIT_CUDA=0.")
    if not torch.cuda.device_count():
        yield Check("no NVIDIA GPU, so models will run on the CPU")


def _device(title: str, name: str, fix: str) -> Iterator[Check]:
    import torch

    from vllm_plugin_lowbit.kernels import backends
    from vllm_plugin_lowbit.tools.kernel_trials import trials_for

    device = torch.device(name)
    try:
        description = backends.backend_for(device).describe(device)
    except (ImportError, RuntimeError, ValueError) as error:
        yield Check(title, str(error))
        return
    yield Check(f"{title}: {description}")
    for kernel, trial in trials_for(device).items():
        what, problem = f"{kernel} on {name}", None
        try:
            trial(device)
        except Exception as error:  # A driver or a compiler may raise anything.
            problem = f"{what} failed ({error!s:.300}). {fix}"
        yield Check(f"{what} is right", problem)
