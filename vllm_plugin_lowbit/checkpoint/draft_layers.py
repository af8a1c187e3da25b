"""Finds and reads the layers that come with a model to guess its next tokens.

They are of two kinds. An MTP layer is stored with the model, or in a file beside it. Gemma 4's
assistant is a small model of its own, which reads the served model's KV cache.
"""

import fnmatch
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from transformers import AutoConfig, PreTrainedConfig

from vllm_plugin_lowbit.checkpoint.folder import ModelFolder
from vllm_plugin_lowbit.checkpoint.kinds import Checkpoint, FolderCheckpoint, LoneFile
from vllm_plugin_lowbit.checkpoint.model_config import take_quantization_settings
from vllm_plugin_lowbit.checkpoint.size import Sizes, sizes_in
from vllm_plugin_lowbit.checkpoint.tensor_names import mtp_tensors
from vllm_plugin_lowbit.checkpoint.text_files import read_json
from vllm_plugin_lowbit.checkpoint.weight_files import joined, read_tensors, starts_with
from vllm_plugin_lowbit.formats import Format, Unquantized, format_from_config
from vllm_plugin_lowbit.formats.gguf.format import Gguf

if TYPE_CHECKING:
    from vllm_plugin_lowbit.checkpoint.gguf.model import GgufModel

ASSISTANTS = ("gemma4_assistant", "gemma4_unified_assistant")
MTP_FILES = "*mtp*.safetensors"  # An index may leave them out.
# Copies of the model's own matrices, and a table that only makes a GPU's head cheaper.
NOT_READ = re.compile(r"\.\d+\.(embed_tokens|shared_head\.head)\.|^(masked_embedding|lm_head)\.")
COMMON_TOKENS, COMMON_WEIGHTS = 1 << 16, 1 << 26
HEAD_BITS = 4.75  # With its scales and zero points.


def common_tokens(vocabulary: int, width: int) -> int:
    """How many rows of a head are kept for guessing. A narrow head can afford more."""
    return min(vocabulary, max(COMMON_TOKENS, COMMON_WEIGHTS // width))


class DraftTensors(NamedTuple):
    tensors: dict[str, torch.Tensor]
    format: Format | None = None  # None for the served model's.
    assistant: PreTrainedConfig | None = None  # The config of its layers.

    def held_bytes(self, served: PreTrainedConfig) -> int:
        """Floats are rounded to a byte, and the head gets a short copy."""
        text = self.assistant or served.get_text_config()
        head = common_tokens(text.vocab_size, text.hidden_size) * text.hidden_size
        sizes = (x.numel() if x.is_floating_point() else x.nbytes for x in self.tensors.values())
        return sum(sizes) + int(head * HEAD_BITS / 8)


class DraftLayers(NamedTuple):
    """Where they are. It is small, so that an engine's config can carry it."""

    files: tuple[Path, ...]
    is_assistant: bool = False

    def __str__(self) -> str:
        first = self.files[0]
        if not self.is_assistant:
            return f"the MTP layer in {first.name}"
        return f"the assistant {first.name if _is_gguf(first) else first.parent}"

    def read(
        self, config: PreTrainedConfig, open_gguf: Callable[[], "GgufModel"] | None = None
    ) -> DraftTensors:
        """The arguments give the served model. Tensors are mapped, and so not read yet."""
        if _is_gguf(self.files[0]):
            return self._read_gguf(open_gguf)
        stored = joined({file: read_tensors(file) for file in self.files})
        tensors = {name: each for name, each in stored.items() if not NOT_READ.search(name)}
        if not self.is_assistant:
            pattern = mtp_tensors(config, only_first=True)  # It serves for every depth.
            return DraftTensors({name: x for name, x in tensors.items() if pattern.search(name)})
        own = AutoConfig.from_pretrained(self.files[0].parent)
        settings = take_quantization_settings(own)
        format_ = format_from_config(settings) if settings else Unquantized()
        return DraftTensors(tensors, format_, own.get_text_config())

    def _read_gguf(self, open_gguf: Callable[[], "GgufModel"] | None) -> DraftTensors:
        from vllm_plugin_lowbit.checkpoint.gguf import container, draft_layers

        if self.is_assistant:
            config, tensors = draft_layers.read_assistant(container.Container(self.files[0]))
            return DraftTensors(dict(tensors), Gguf(), AutoConfig.for_model(**config))
        if open_gguf is None:
            raise ValueError("It is a GGUF, and so needs a GGUF of the model.")
        model = open_gguf()
        is_inside = self.files[0] == model.file.path.absolute()
        file = model.file if is_inside else container.Container(self.files[0])
        return DraftTensors(dict(draft_layers.mtp_tensors(model, file)), Gguf())


def layers_with(checkpoint: Checkpoint, config: PreTrainedConfig) -> DraftTensors | None:
    from vllm_plugin_lowbit.checkpoint.gguf.model import GgufModel

    if isinstance(checkpoint, GgufModel):
        layers = layers_with_gguf(checkpoint)
        return layers.read(config, lambda: checkpoint) if layers else None
    assert isinstance(checkpoint, FolderCheckpoint)
    if isinstance(checkpoint, LoneFile):
        return None
    layers = layers_with_folder(checkpoint.folder, config)
    return layers.read(config) if layers else None


def layers_with_folder(
    folder: ModelFolder, config: PreTrainedConfig, headers: Mapping[Path, Sizes] | None = None
) -> DraftLayers | None:
    """It downloads a file of them, if the hub has one. `headers` saves opening the others."""
    if config.get_text_config().model_type.startswith("gemma4"):
        path = folder.path.absolute()
        places = (path / "assistant", path.with_name(f"{path.name}-assistant"))
        folders = (ModelFolder.find(str(place)) for place in places if place.is_dir())
        return next(filter(None, map(assistant_in, folders)), None)
    files = mtp_files(folder, config, headers)
    return DraftLayers(files) if files else None


def mtp_files(
    folder: ModelFolder, config: PreTrainedConfig, headers: Mapping[Path, Sizes] | None = None
) -> tuple[Path, ...]:
    def holds_some(file: Path) -> bool:
        if file.suffix != ".safetensors":
            return False
        return any(map(mtp_tensors(config).search, (headers or {}).get(file) or sizes_in(file)))

    files = list(filter(holds_some, headers or folder.weight_files()))
    if not files and fnmatch.filter(folder.names, MTP_FILES):
        files = list(filter(holds_some, (folder.path / name for name in folder.fetch(MTP_FILES))))
    return tuple(file.absolute() for file in files)


def layers_with_gguf(model: "GgufModel") -> DraftLayers | None:
    from vllm_plugin_lowbit.checkpoint.gguf import companions, draft_layers

    if draft_layers.has_mtp_layer(model.file):
        return DraftLayers((model.file.path.absolute(),))
    is_drafting = draft_layers.drafting_files(model)
    folder, files = companions.beside(model.file.path, is_drafting)
    names = companions.named_for(model.file.path.name, is_drafting, files)
    return next(filter(None, (layers_in_file(folder / name) for name in names)), None)


def assistant_in(folder: ModelFolder | None) -> DraftLayers | None:
    if folder is None or "config.json" not in folder.names:
        return None
    if read_json(folder.path / "config.json").get("model_type") not in ASSISTANTS:
        return None
    return DraftLayers(tuple(file.absolute() for file in folder.weight_files()), True)


def layers_in_file(path: Path) -> DraftLayers | None:
    """None for a whole model."""
    if not _is_gguf(path):
        return None
    from vllm_plugin_lowbit.checkpoint.gguf import container, draft_layers

    file = container.Container(path)
    is_assistant = file.architecture == draft_layers.ASSISTANT
    is_whole = any(tensor.startswith("blk.0.") for tensor in file.tensors)
    is_mtp = draft_layers.has_mtp_layer(file) and not is_whole
    return DraftLayers((path.absolute(),), is_assistant) if is_assistant or is_mtp else None


def _is_gguf(file: Path) -> bool:
    return starts_with(file, b"GGUF")
