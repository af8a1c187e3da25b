"""`lowbit doctor`: finds the faults that keep vLLM from ever calling the plugin."""

import os

from vllm_plugin_lowbit import installation


def doctor() -> int:
    checks = [
        (f"vLLM {installation.version_of('vllm')}", installation.vllm_version_problem()),
        ("entry points are installed", installation.entry_point_problem()),
        (_setting("VLLM_PLUGINS"), installation.plugin_list_problem()),
        (_setting("VLLM_TARGET_DEVICE"), installation.target_device_problem()),
        _native_library(),
        *_gpus(),
    ]
    for finding, problem in checks:
        print(f"FAIL  {problem}" if problem else f"ok    {finding}")
    return int(any(problem for _, problem in checks))


def _setting(variable: str) -> str:
    return f"{variable} is {os.environ[variable]!r}" if variable in os.environ else f"no {variable}"


def _native_library() -> tuple[str, str | None]:
    try:
        from vllm_plugin_lowbit.kernels.cpu.library import describe
    except (ImportError, ValueError) as error:
        return "", str(error)
    return f"CPU kernels: {describe()}", None


def _gpus() -> list[tuple[str, str | None]]:
    import torch

    from vllm_plugin_lowbit.kernels.gpu.device import describe

    findings: list[tuple[str, str | None]] = []
    for index in range(torch.cuda.device_count()):
        try:
            findings.append((f"GPU {index}: {describe(torch.device('cuda', index))}", None))
        except NotImplementedError as error:
            findings.append(("", str(error)))
    return findings
