"""The matrices that follow an embedding model's pooling, as sentence-transformers stores them."""

import json
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file

from vllm_plugin_lowbit.checkpoint.gguf.container import Container


def read_projections(file: Container, names: Sequence[str], width: int) -> list[torch.Tensor]:
    matrices = [file.tensors[f"{name}.weight"].dequantize() for name in names]
    for name, matrix in zip(names, matrices, strict=True):
        if matrix.shape[1:] != (width,) or not matrix.isfinite().all():
            raise file.error(f"needs finite rows of {width} values in {name}.weight")
        width = len(matrix)
    return matrices


def write_projections(folder: Path, matrices: Sequence[torch.Tensor]) -> None:
    modules = []
    for number, matrix in enumerate(matrices):
        (own := folder / f"{number}_Dense").mkdir()
        sizes = {"out_features": matrix.shape[0], "in_features": matrix.shape[1], "bias": False}
        (own / "config.json").write_text(json.dumps(sizes))
        save_file({"linear.weight": matrix}, own / "model.safetensors")
        (own / "model.safetensors").chmod(
            (own / "config.json").stat().st_mode
        )  # It is born private.
        modules.append({"path": own.name, "type": "sentence_transformers.models.Dense"})
    if modules:
        (folder / "modules.json").write_text(json.dumps(modules))
