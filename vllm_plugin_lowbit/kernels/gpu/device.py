"""What a GPU is, and whether the CUDA library runs on it."""

import functools
import logging
from pathlib import Path
from typing import NamedTuple

import torch

LIBRARY = Path(__file__).parents[2] / "_cuda.so"

# Under vLLM's logger, so that its users see it in their format. Elsewhere it goes to stderr.
logger = logging.getLogger("vllm.lowbit")


class Gpu(NamedTuple):
    name: str
    capability: int  # 90 for sm_90.
    multiprocessors: int
    has_library: bool


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    found = torch.cuda.get_device_properties(device)
    capability = 10 * found.major + found.minor
    if capability < 75:
        raise NotImplementedError(f"lowbit needs sm_75 or later. {found.name} is sm_{capability}.")
    has_library = capability >= 80 and _load_library()
    return Gpu(found.name, capability, found.multi_processor_count, has_library)


@functools.cache
def _load_library() -> bool:
    try:
        torch.ops.load_library(str(LIBRARY))
    except OSError as error:
        logger.warning(
            "lowbit's CUDA library did not load (%s), so slower Triton kernels stand in. To build "
            "it, run `LOWBIT_CUDA=1 pip install .` in the project's folder.",
            error.__cause__ or error,
        )
        return False
    return True


def describe(device: torch.device) -> str:
    gpu = gpu_of(device)
    library = "with" if gpu.has_library else "without"
    return f"{gpu.name}, sm_{gpu.capability}, {library} the CUDA library"
