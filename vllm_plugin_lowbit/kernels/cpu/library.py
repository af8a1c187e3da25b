"""Loads the native library, and chooses its instruction set and its number of threads."""

import os

import torch

import vllm_plugin_lowbit.kernels.operators  # noqa: F401  (the schemas that the library implements)
from vllm_plugin_lowbit.host import usable_cores

try:
    import vllm_plugin_lowbit._cpu as native
except ImportError as error:
    raise ImportError(
        f"The native library of vllm-plugin-lowbit did not load ({error}). Build it for this "
        "Python by running `pip install .` in the project's folder. If it is installed already, "
        "start from another folder, since the sources there hide the installed package."
    ) from error

INSTRUCTION_SETS = ("generic", "neon_dot", "neon_i8mm", "avx2", "avx_vnni", "avx512_vnni", "amx")


def choose_instruction_set(cap: str | None) -> None:
    cap = cap or INSTRUCTION_SETS[-1]
    if cap not in INSTRUCTION_SETS:
        raise ValueError(f"LOWBIT_ISA is {cap!r}. Choose one of: {', '.join(INSTRUCTION_SETS)}.")
    allowed = INSTRUCTION_SETS[: INSTRUCTION_SETS.index(cap) + 1]
    native.select_isa([name for name in native.supported_isas() if name in allowed][-1])
    if native.matrix_unit_name() in allowed:
        native.use_matrix_unit_where_it_wins()


def describe(device: torch.device | None = None) -> str:
    threads = native.thread_count()
    sizes = [str(size) for size in (16, 32, 64, 128) if size & native.matrix_unit_groups()]
    unit = f" and {native.matrix_unit_name()} (groups of {'/'.join(sizes)})" if sizes else ""
    return f"{native.active_isa()}{unit}, {threads} thread{'s' * (threads > 1)}"


choose_instruction_set(os.environ.get("LOWBIT_ISA"))
native.set_thread_count(usable_cores())
