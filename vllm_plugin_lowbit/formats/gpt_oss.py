"""gpt-oss's own layout: all experts in one tensor, gate and up interleaved, often in MXFP4."""

import re
from collections.abc import Iterator
from typing import ClassVar

import torch

from vllm_plugin_lowbit.formats.base import Format, Scheme
from vllm_plugin_lowbit.formats.fp4 import Fp4Scheme
from vllm_plugin_lowbit.formats.stored import CHECK_FILES, CheckpointError

STACKED = re.compile(r"(.+\.experts)\.(gate_up|down)_proj(|_blocks|_scales|_bias)")
# For each ending, the suffix that readers know and the number of dimensions.
ENDINGS = {
    "": ("weight", 3),
    "_blocks": ("weight_packed", 4),
    "_scales": ("weight_scale", 3),
    "_bias": ("bias", 2),
}


class Mxfp4(Format):
    quant_method = "mxfp4"
    aliases = ("gpt_oss_mxfp4",)
    suffixes: ClassVar = {"weight_packed": 0, "weight_scale": 0}
    harmless = "dequantize modules_to_not_convert"  # Only the experts are ever packed.

    def scheme_for(self, layer: str) -> Scheme:
        return Fp4Scheme(32, has_global_scale=False)

    def lists_as_skipped(self, layer: str) -> bool:
        return ".experts." not in layer


def split_experts(name: str, tensor: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    """Views of each projection of each expert, under the usual names. Other tensors pass."""
    if not (match := STACKED.fullmatch(name)):
        if ".experts." in name and "gate_up" in name:
            raise CheckpointError(
                f"{name} joins gate and up in an order that lowbit does not know. Use the "
                "original checkpoint, a GGUF file, or one that stores each projection on its own."
            )
        yield name, tensor
        return
    layer, projection, ending = match.groups()
    suffix, dimensions = ENDINGS[ending]
    if tensor.dim() != dimensions:
        raise CheckpointError(
            f"{name} has shape {list(tensor.shape)}, but should have {dimensions} dimensions. "
            + CHECK_FILES
        )
    for expert, stored in enumerate(tensor):
        rows = stored.T if suffix == "weight" else stored.flatten(1) if dimensions > 2 else stored
        parts = {"down": rows} if projection == "down" else {"gate": rows[::2], "up": rows[1::2]}
        for part, values in parts.items():
            yield f"{layer}.{expert}.{part}_proj.{suffix}", values
