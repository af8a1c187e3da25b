"""vLLM's own loader, on the files that `checkpoint` chooses."""

import copy
import time
from collections.abc import Generator
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME
from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.model_executor.model_loader import get_model_loader_cls
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.weight_utils import enable_tqdm

from vllm_plugin_lowbit.checkpoint.kinds import LoneFile
from vllm_plugin_lowbit.checkpoint.weight_files import joined, open_weight_file
from vllm_plugin_lowbit.installation import NAME
from vllm_plugin_lowbit.serving.loading import model_files

ORIGINAL_FORMAT = "lowbit_load_format"
WEIGHTS_FILES = "lowbit_weights_files"


def lone_files(config: VllmConfig) -> list[Path]:
    """The served model's file and any `mmproj`. A folder has none."""
    extra: Any = config.load_config.model_loader_extra_config
    return list(map(Path, extra.get(WEIGHTS_FILES, {}).get(config.model_config.model, ())))


def use_strict_loader(config: LoadConfig) -> None:
    if config.load_format in (NAME, "dummy"):
        return
    if get_model_loader_cls(config) is not DefaultModelLoader:
        raise ValueError(
            f"lowbit cannot load with --load-format {config.load_format}. Put the checkpoint in a "
            "local folder or on the Hugging Face hub, and leave that flag out."
        )
    extra: Any = config.model_loader_extra_config
    config.model_loader_extra_config = {**extra, ORIGINAL_FORMAT: config.load_format}
    config.load_format = NAME


class FileLoader(DefaultModelLoader):
    def __init__(self, load_config: LoadConfig) -> None:
        load_config = copy.copy(load_config)
        given: Any = load_config.model_loader_extra_config
        # Under any quantization, vLLM otherwise stops looking for missing tensors.
        extra = {"enable_weights_track": True, **given}
        load_config.load_format = extra.pop(ORIGINAL_FORMAT, "auto")
        self._files = extra.pop(WEIGHTS_FILES, {})
        load_config.model_loader_extra_config = extra
        super().__init__(load_config)

    def _prepare_weights(
        self,
        model_name_or_path: str,
        subfolder: str | None,
        revision: str | None,
        fall_back_to_pt: bool,
        allow_patterns_overrides: list[str] | None,
    ) -> tuple[str, list[str], bool, str]:
        folder = None
        if subfolder is None and allow_patterns_overrides is None:
            cache = self.load_config.download_dir
            folder = model_files.find_folder(model_name_or_path, revision, cache_dir=cache)
        if folder and model_files.has_usual_files(folder, self.load_config.load_format):
            headers = model_files.read_headers(folder)
            joined(headers)  # vLLM would let the later of two tensors win.
            files = list(map(str, headers))
            is_safetensors = files[0].endswith(".safetensors")
            return str(folder.path), files, is_safetensors, SAFE_WEIGHTS_INDEX_NAME
        prepared = super()._prepare_weights(
            model_name_or_path, subfolder, revision, fall_back_to_pt, allow_patterns_overrides
        )
        for file in prepared[1]:
            open_weight_file(Path(file))
        return prepared

    def _weight_files(self, model_config: ModelConfig, model: torch.nn.Module) -> list[Path]:
        """All that `get_all_weights` reads."""
        if files := list(map(Path, self._files.get(model_config.model, ()))):
            return [*model_files.lone_file(*files).files(), *files[1:]]
        primary = self.Source(
            model_config.model,
            model_config.revision,
            allow_patterns_overrides=getattr(model, "allow_patterns_overrides", None),
        )
        return [
            Path(file)
            for each in (primary, *getattr(model, "secondary_weights", ()))
            for file in self._prepare_weights(
                each.model_or_path,
                each.subfolder,
                each.revision,
                each.fall_back_to_pt,
                each.allow_patterns_overrides,
            )[1]
        ]

    def get_all_weights(
        self, model_config: ModelConfig, model: torch.nn.Module
    ) -> Generator[tuple[str, torch.Tensor], None, None]:
        if files := self._files.get(model_config.model):
            checkpoint = model_files.lone_file(*map(Path, files))
            return self._tensors_of(checkpoint, Path(files[0]).name, model_config)
        return super().get_all_weights(model_config, model)

    def _tensors_of(
        self, checkpoint: LoneFile, file_name: str, model_config: ModelConfig
    ) -> Generator[tuple[str, torch.Tensor], None, None]:
        self.counter_before_loading_weights = time.perf_counter()
        is_tied = getattr(model_config.hf_config, "tie_word_embeddings", False)
        with tqdm(
            desc=f"Converting {file_name}",
            total=checkpoint.stored_bytes,
            unit="B",
            unit_scale=True,
            disable=not enable_tqdm(self.load_config.use_tqdm_on_load),
        ) as progress:
            for name, tensor in checkpoint.tensors():
                if not (is_tied and name == "lm_head.weight"):
                    yield name, tensor
                progress.update(min(tensor.nbytes, checkpoint.stored_bytes - progress.n))
            progress.update(checkpoint.stored_bytes - progress.n)
