"""The tiny checkpoints that real quantizers wrote, each with the logits that it must give.

Those in tests/checkpoints cover every format. More may lie in ../shared, beside the clone. Those
are extras: they add cases under --slow, and none if they are absent.
"""

from pathlib import Path

import pytest
from safetensors.torch import load_file

CHECKPOINTS = Path(__file__).resolve().parents[1] / "checkpoints"
SHARED = CHECKPOINTS.parents[2] / "shared"
REFERENCE = "reference/expected.safetensors"


def _folders_in(root):
    return {file.parents[1].name: file.parents[1] for file in sorted(root.glob(f"*/{REFERENCE}"))}


_OWN = _folders_in(CHECKPOINTS)
FOLDERS = _folders_in(SHARED / "checkpoints") | _folders_in(SHARED / "cases") | _OWN
NAMES = list(_OWN)


def extra(name, *values):
    """The parameters of a case on an extra checkpoint, as a list that is empty if it is absent."""
    return [pytest.param(name, *values, marks=pytest.mark.slow)] if name in FOLDERS else []


def extras(*names):
    return [case for name in names for case in extra(name)]


EXTRAS = extras(*sorted(FOLDERS.keys() - _OWN.keys()))

TENSOR = {"tensor_parallel_size": 2}
PIPELINE = {"pipeline_parallel_size": 2}
EXPERT = TENSOR | {"enable_expert_parallel": True}
# A checkpoint, and the options that split it over two ranks.
SPLITS = [
    pytest.param("awq-qwen3moe-g128", TENSOR, id="experts, a cut group"),
    pytest.param("fp8-block-qwen3-odd-blocks", TENSOR, id="a cut block"),
    pytest.param("gptq-4bit-g64-descact", TENSOR, id="act-order"),
    pytest.param("gguf-q3_k_m", TENSOR, id="gguf"),
    pytest.param("torchao015-e5m2", TENSOR, id="torchao"),
    pytest.param("mlx-mixed", TENSOR, id="mlx"),
    pytest.param("gptq-4bit-g64-descact", PIPELINE, id="pipeline"),
    pytest.param("awq-qwen3moe-g128", EXPERT, id="whole experts"),
    *extra("awq-llama-g128-odd-groups", TENSOR),
    *extra("ct-w4a16-g32-kimi-moe", TENSOR),
    *extra("fp8-block-deepseek-v3", TENSOR),
]


def reference_checkpoint(name):
    """What to serve, which is a file if there is one or else the folder, and its reference."""
    folder = FOLDERS[name]
    files = (file for file in folder.glob("model.*") if file.suffix in (".gguf", ".pt"))
    return next(files, folder), load_file(folder / REFERENCE)
