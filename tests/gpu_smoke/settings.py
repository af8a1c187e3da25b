"""How the tiny models run on a GPU."""

import os

import torch

from tests.support.families import CONVERTED
from tests.support.references import FOLDERS

GPUS = torch.cuda.device_count()
OPTIONS = {
    "lowbit": {"weights": "keep"},
    "max_model_len": 64,
    "max_num_seqs": 2,
    "max_num_batched_tokens": 64,
    "kv_cache_memory_bytes": 64 << 20,
    "gpu_memory_utilization": 0.05,  # Several share the GPU.
    # The step plan knows only the CPU's kernels.
    "enforce_eager": GPUS == 0 or "LOWBIT_SMOKE_EAGER" in os.environ,
}
# These are there for their families, not for their formats.
FAMILIES = ("gguf-gemma4", "gguf-gpt-oss", "gguf-qwen3.5", "mlx-deepseek", "mlx-qwen3-next")
FAMILIES += tuple(f"gguf-{name}" for name in CONVERTED)
NAMES = [name for name in FOLDERS if not name.startswith(FAMILIES)]
