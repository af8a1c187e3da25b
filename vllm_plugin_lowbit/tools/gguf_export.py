"""The exports that give a GGUF file. Making one checks that the adapter fits the model."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from vllm_plugin_lowbit.checkpoint.adapters.checks import Adapter, no_place_for
from vllm_plugin_lowbit.checkpoint.adapters.factors import plain_name
from vllm_plugin_lowbit.checkpoint.gguf import merging
from vllm_plugin_lowbit.checkpoint.gguf.adapter import (
    adapted_matrices,
    check_llama_cpp_applies,
    write_gguf_adapter,
)
from vllm_plugin_lowbit.checkpoint.gguf.adapter_layout import AdapterLayout, Share
from vllm_plugin_lowbit.checkpoint.gguf.model import GgufModel
from vllm_plugin_lowbit.checkpoint.gguf.places import EMBEDDING, HEAD
from vllm_plugin_lowbit.checkpoint.kinds import Checkpoint, Contents
from vllm_plugin_lowbit.formats.rounding import is_in_tower
from vllm_plugin_lowbit.options import Weights
from vllm_plugin_lowbit.tools import logger
from vllm_plugin_lowbit.tools.adapter_fit import check_adapter

ALWAYS_TIED = ("gemma", "gemma2", "command-r", "cohere2")  # llama.cpp loads no head for them.


class AdapterExport:
    def __init__(self, checkpoint: Checkpoint, contents: Contents, adapter: Adapter) -> None:
        names: Iterable[str]
        if isinstance(checkpoint, GgufModel):
            self._layout, names = _layout_of(checkpoint), checkpoint.file.as_stored
        else:
            self._layout = AdapterLayout.of_config(contents.config)
            names = self._layout.names
        self._adapter = adapter
        self._matrices, is_tied = _placed(self._layout, names, contents, adapter)
        check_llama_cpp_applies(self._layout, self._matrices, is_tied)

    def write(self, path: Path) -> Counter[str]:
        factors, alpha = self._adapter.factors(), self._adapter.config.lora_alpha or 1.0
        write_gguf_adapter(path, self._layout.architecture, self._matrices, factors, alpha)
        return Counter({"pair of factors": len(self._matrices)})


class MergedGgufExport:
    def __init__(
        self, model: GgufModel, contents: Contents, adapter: Adapter, weights: Weights
    ) -> None:
        if weights not in merging.KINDS:
            raise ValueError(f"GGUF has no {weights}. Choose from: {', '.join(merging.KINDS)}.")
        self._adapter, self._kind = adapter, merging.KINDS[weights]
        self._file = model.file
        self._matrices, _ = _placed(_layout_of(model), self._file.as_stored, contents, adapter)
        ends = self._matrices.keys() & {EMBEDDING, HEAD}
        if ends and self._file.architecture in ALWAYS_TIED:
            raise ValueError(
                f"The adapter changes {min(ends)}, but llama.cpp has one matrix for the embedding "
                f"and the head of {self._file.architecture}. Train it without that layer."
            )

    def write(self, path: Path) -> Counter[str]:
        changes = self._adapter.factors()
        return merging.write_merged(path, self._file, self._matrices, changes, self._kind)


def _layout_of(model: GgufModel) -> AdapterLayout:
    return AdapterLayout.of_places(model.file.architecture, model.placement.places)


def _placed(
    layout: AdapterLayout, names: Iterable[str], contents: Contents, adapter: Adapter
) -> tuple[dict[str, list[Share]], bool]:
    """The stored matrices that the adapter changes, and whether the model's head is tied."""
    towers = {name: adapter.layers.pop(name) for name in list(filter(is_in_tower, adapter.layers))}
    if changed := [name for name, stored in towers.items() if stored.scaled().up.any()]:
        if not adapter.layers:
            raise no_place_for(changed[0])
        logger.warning(
            f"A GGUF holds no tower, so changes to it are left out, such as {changed[0]}."
        )
    is_tied = check_adapter(contents, adapter)
    if adapter.whole:
        raise ValueError(
            f"The adapter replaces {min(adapter.whole)}, but only matrices can be merged into a "
            "GGUF. Merge it into the model's folder, and convert that."
        )
    matrices = adapted_matrices(layout, dict.fromkeys([*names, HEAD]), adapter.layers)
    placed = {plain_name(share.layer) for shares in matrices.values() for share in shares}
    if unplaced := adapter.layers.keys() - placed:
        raise ValueError(
            f"The adapter changes {min(unplaced)}, which a GGUF of {layout.architecture} has no "
            "matrix for. Train it without that layer."
        )
    return matrices, is_tied
