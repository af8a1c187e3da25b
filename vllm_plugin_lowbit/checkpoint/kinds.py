"""One class for each kind of checkpoint. GGUF's is in `gguf/model.py`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoTokenizer, GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.utils import cached_file

from vllm_plugin_lowbit.checkpoint.folder import ModelFolder
from vllm_plugin_lowbit.checkpoint.model_config import read_configs, take_quantization_settings
from vllm_plugin_lowbit.checkpoint.tensor_names import unneeded_tensors
from vllm_plugin_lowbit.checkpoint.text_files import (
    GENERATION,
    TOKENIZER_FILES,
    check_text_files,
    read_json,
)
from vllm_plugin_lowbit.checkpoint.torchao import QUANTIZATION_CONFIG, TorchaoFile
from vllm_plugin_lowbit.checkpoint.weight_files import joined, read_tensors
from vllm_plugin_lowbit.formats import CheckpointError, format_from_config
from vllm_plugin_lowbit.formats.base import Format, Tensors

VOCABULARY_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model")  # Any will do.
# Given all that some files depend on, and a function that writes them, it returns their folder.
Store = Callable[[object, Callable[[Path], object]], str]


class Contents(NamedTuple):
    config: PreTrainedConfig
    generation: GenerationConfig | None
    format: Format
    tensors: dict[str, torch.Tensor]  # Mapped, and so not read yet.
    warning: str | None = None


class Checkpoint(ABC):
    @abstractmethod
    def read(self) -> Contents: ...

    @abstractmethod
    def tokenizer(self) -> PreTrainedTokenizerBase: ...

    @abstractmethod
    def files(self) -> list[Path]:
        """Those that hold its weights."""

    @abstractmethod
    def end_tokens(self) -> int | list[int] | None:
        """Those that stop a server, beside the tokenizer's own."""


class LoneFile(Checkpoint):
    """An engine reads only folders, so a file also says which ones stand for it."""

    pools = False  # It gives embeddings or scores, and no text.
    pooling: str | None = None  # How, if it says so.
    stored_bytes: int
    held_bytes: int  # Once it is loaded. It errs on the low side.

    def warning(self) -> str | None:
        return None

    @abstractmethod
    def tensors(self) -> Tensors: ...

    @abstractmethod
    def overrides(self) -> dict[str, Any]:
        """What the file settles, and so holds under any config."""

    @abstractmethod
    def config_folder(self, named_config: str | None, pools: bool, store: Store) -> str:
        """`named_config` is the user's own, and `pools` says that embeddings are wanted."""

    @abstractmethod
    def tokenizer_folder(self, named_config: str | None, store: Store) -> str | None:
        """None for the config's folder."""


class FolderCheckpoint(Checkpoint):
    """A folder, or a repository on the hub."""

    def __init__(self, name: str) -> None:
        self._name = name

    @cached_property
    def folder(self) -> ModelFolder:
        return ModelFolder.find(self._name)

    @cached_property
    def _weight_files(self) -> list[Path]:
        """Finding them asks the hub."""
        return self.folder.weight_files()

    def files(self) -> list[Path]:
        return self._weight_files

    def read(self) -> Contents:
        """The configs come first, so that nothing large is fetched for a model that cannot load."""
        folder = self.folder
        config, generation = read_configs(folder)
        settings = take_quantization_settings(config)
        format_ = format_from_config(settings) if settings else folder.separate_format()
        stored = joined({file: read_tensors(file) for file in self.files()})
        unneeded = unneeded_tensors(config)
        tensors = {name: tensor for name, tensor in stored.items() if not unneeded.search(name)}
        return Contents(config, generation, format_, tensors, format_.note)

    def tokenizer(self) -> PreTrainedTokenizerBase:
        folder = Path(self._name).expanduser()  # From the hub, transformers fetches what it needs.
        check_text_files(folder, ("config.json", *TOKENIZER_FILES))
        return AutoTokenizer.from_pretrained(folder)

    def end_tokens(self) -> int | list[int] | None:
        for name in (GENERATION, "config.json"):
            if file := cached_file(self._name, name, _raise_exceptions_for_missing_entries=False):
                settings = read_json(Path(file))
                return (settings.get("text_config", {}) | settings).get("eos_token_id")
        return None


class TorchaoCheckpoint(FolderCheckpoint, LoneFile):
    """Its config and its tokenizer lie beside it."""

    def __init__(self, path: Path) -> None:
        self._path, self._beside = path, path.absolute().parent
        super().__init__(str(self._beside))
        self.stored_bytes = self.held_bytes = path.stat().st_size

    @cached_property
    def _file(self) -> TorchaoFile:
        return TorchaoFile(self._path)

    def read(self) -> Contents:
        configs = read_configs(self.folder)
        return Contents(*configs, format_from_config(QUANTIZATION_CONFIG), dict(self.tensors()))

    def files(self) -> list[Path]:
        return [self._path]

    def tensors(self) -> Tensors:
        return self._file.tensors()

    def overrides(self) -> dict[str, Any]:
        untied = {"tie_word_embeddings": False} if self._file.has_own_head else {}
        return {"quantization_config": QUANTIZATION_CONFIG} | untied

    def config_folder(self, named_config: str | None, pools: bool, store: Store) -> str:
        if not named_config and not (self._beside / "config.json").exists():
            raise CheckpointError(
                f"{self._path} has no config.json beside it. Name one with --hf-config-path."
            )
        return named_config or str(self._beside)

    def tokenizer_folder(self, named_config: str | None, store: Store) -> str | None:
        if any((self._beside / name).exists() for name in VOCABULARY_FILES):
            return str(self._beside)
        if not named_config:
            fix = "Name one with --tokenizer."
            raise CheckpointError(f"{self._path} has no tokenizer beside it. {fix}")
        return None
