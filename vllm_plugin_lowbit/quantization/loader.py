"""vLLM's own loader, made to stop at a damaged checkpoint and to name the file or tensor."""

import contextlib
import copy
import logging
import re
import time
from collections.abc import Callable, Generator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME
from vllm.config import LoadConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.model_loader import get_model_loader_cls
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.weight_utils import enable_tqdm

from vllm_plugin_lowbit.formats import CheckpointError, Format
from vllm_plugin_lowbit.formats.base import Tensors
from vllm_plugin_lowbit.formats.files import check_weight_file, is_gguf
from vllm_plugin_lowbit.formats.model_config import unneeded_tensors
from vllm_plugin_lowbit.formats.rounding import is_in_tower
from vllm_plugin_lowbit.formats.stored import CHECK_FILES, StoredMatrix
from vllm_plugin_lowbit.formats.torchao import TorchaoFile
from vllm_plugin_lowbit.formats.weight_files import read_tensors
from vllm_plugin_lowbit.installation import NAME
from vllm_plugin_lowbit.quantization.config import LowbitConfig
from vllm_plugin_lowbit.quantization.ledger import Ledger
from vllm_plugin_lowbit.quantization.ministral import tabulate_temperature
from vllm_plugin_lowbit.quantization.placeholder import remember_name
from vllm_plugin_lowbit.quantization.stored_files import find_folder, has_usual_files, stored_sizes
from vllm_plugin_lowbit.quantization.suppression import suppress_tokens
from vllm_plugin_lowbit.quantization.tied_head import TiedHead
from vllm_plugin_lowbit.weight import FLOAT_DTYPES

ORIGINAL_FORMAT = "lowbit_load_format"
WEIGHTS_FILES = "lowbit_weights_files"

logger = init_logger("vllm.lowbit")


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


# Every vLLM process imports this class, so its methods import what needs the kernels.
class StrictLoader(DefaultModelLoader):
    def __init__(self, load_config: LoadConfig) -> None:
        load_config = copy.copy(load_config)
        given: Any = load_config.model_loader_extra_config
        # Under any quantization, vLLM otherwise stops looking for missing tensors.
        extra = {"enable_weights_track": True, **given}
        load_config.load_format = extra.pop(ORIGINAL_FORMAT, "auto")
        self._files = extra.pop(WEIGHTS_FILES, {})
        load_config.model_loader_extra_config = extra
        super().__init__(load_config)
        self._loading: str | None = None
        self._format: Format | None = None
        self._watch: Callable[[Tensors], Tensors] = iter

    def load_model(
        self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = ""
    ) -> torch.nn.Module:
        from vllm_plugin_lowbit.quantization.adoption import share_equal_heads
        from vllm_plugin_lowbit.quantization.summary import summarize

        model = super().load_model(vllm_config, model_config, prefix)
        if model_config.word_embeddings_untied_by_checkpoint:
            share_equal_heads(model)
        if isinstance(lowbit := vllm_config.quant_config, LowbitConfig):
            device = torch.device(vllm_config.device_config.device_type)
            logger.info_once("%s", summarize(model, lowbit, device), scope="global")
        return model

    def create_model(
        self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = ""
    ) -> torch.nn.Module:
        from vllm_plugin_lowbit.quantization.adoption import (
            adopt_heads,
            adopt_routers,
            adopt_towers,
            forget_absent_heads,
        )
        from vllm_plugin_lowbit.quantization.gpt_oss import adopt_gpt_oss
        from vllm_plugin_lowbit.quantization.source import WeightSource

        model = super().create_model(vllm_config, model_config, prefix)
        if not isinstance(lowbit := vllm_config.quant_config, LowbitConfig):
            return model  # A draft model that is not ours.
        new_source = partial(WeightSource, lowbit.format, lowbit.options)
        stored = partial(stored_sizes, model_config)
        self._format = lowbit.format
        forget_absent_heads(model)
        suppress_tokens(model, model_config.hf_config)
        with set_current_vllm_config(vllm_config):
            may_equal_head = model_config.word_embeddings_untied_by_checkpoint
            adopt_heads(model, new_source, may_equal_head or lowbit.format.packs_embeddings)
            adopt_routers(model, new_source, stored)
            if vllm_config.device_config.device_type == "cpu":
                adopt_towers(model, new_source)
                tabulate_temperature(model, model_config.max_model_len)
        if type(model).__name__ == "GptOssForCausalLM":
            adopt_gpt_oss(model)
        return model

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
            folder = find_folder(model_name_or_path, revision=revision, cache_dir=cache)
        if folder and has_usual_files(folder, self.load_config.load_format):
            files = folder.weight_files()
            read_tensors(files, "meta")  # vLLM would let the later of two tensors win.
            is_safetensors = files[0].suffix == ".safetensors"
            return str(folder.path), list(map(str, files)), is_safetensors, SAFE_WEIGHTS_INDEX_NAME
        prepared = super()._prepare_weights(
            model_name_or_path, subfolder, revision, fall_back_to_pt, allow_patterns_overrides
        )
        for file in prepared[1]:
            check_weight_file(Path(file))
        return prepared

    def get_all_weights(
        self, model_config: ModelConfig, model: torch.nn.Module
    ) -> Generator[tuple[str, torch.Tensor], None, None]:
        tensors: Tensors
        if file := self._files.get(model_config.model):
            tensors = self._tensors_of(Path(file), model_config)
        else:
            tensors = super().get_all_weights(model_config, model)
        if model_config.runner_type != "draft":
            tensors = _without_unneeded(tensors, model, model_config)
        if self._format is not None:
            tensors = self._format.standardized(tensors, model_config.hf_config)
        for name, tensor in self._watch(tensors):
            remember_name(tensor, name)
            self._loading = name
            yield name, tensor
            self._loading = None

    def _tensors_of(
        self, file: Path, model_config: ModelConfig
    ) -> Generator[tuple[str, torch.Tensor], None, None]:
        from vllm_plugin_lowbit.formats.gguf.model import GgufModel

        self.counter_before_loading_weights = time.perf_counter()
        checkpoint = GgufModel(file) if is_gguf(file) else TorchaoFile(file)
        is_tied = getattr(model_config.hf_config, "tie_word_embeddings", False)
        with tqdm(
            desc=f"Converting {file.name}",
            total=checkpoint.size,
            unit="B",
            unit_scale=True,
            disable=not enable_tqdm(self.load_config.use_tqdm_on_load),
        ) as progress:
            for name, tensor in checkpoint.tensors():
                if not (is_tied and name == "lm_head.weight"):
                    yield name, tensor
                progress.update(min(tensor.nbytes, checkpoint.size - progress.n))
            progress.update(checkpoint.size - progress.n)

    def load_weights(self, model: torch.nn.Module, model_config: ModelConfig) -> None:
        from vllm_plugin_lowbit.quantization.leftovers import Leftovers

        ledger, head = Ledger(), TiedHead(model_config)
        self._watch = lambda tensors: head.withheld_if_absent(
            ledger.enter(head.seeing(tensors)), model
        )
        try:
            with self._naming_the_tensor(), ledger.watching(model):
                super().load_weights(model, model_config)
        finally:
            self._watch = iter
        if self._format is None:
            return
        filled = {destination.layer for destination in ledger.destinations.values()}
        ledger.unused.difference_update(head.fill_embedding(model, filled))
        # A draft takes its own part of the target's checkpoint, and an encoder only the towers.
        is_encoder = getattr(model_config.multimodal_config, "mm_encoder_only", False)
        if model_config.runner_type != "draft" and not is_encoder:
            Leftovers(model, model_config, ledger, head).settle()

    @contextlib.contextmanager
    def _naming_the_tensor(self) -> Generator[None, None, None]:
        loading_log = logging.getLogger("vllm.model_executor.models.utils")
        loading_log.addFilter(_is_not_about_dtypes)
        try:
            yield
        except (AssertionError, AttributeError, KeyError, RuntimeError, ValueError) as error:
            if self._loading is None or isinstance(error, CheckpointError):
                raise
            reason = str(error).partition(" The available parameters")[0]
            raise CheckpointError(
                f"{self._loading} does not fit the model that config.json describes "
                f"({type(error).__name__}: {reason:.300}). {CHECK_FILES} If they do, vLLM's code "
                "for this model cannot take this tensor as it is stored."
            ) from error
        finally:
            loading_log.removeFilter(_is_not_about_dtypes)

    def track_weights_loading(
        self, model: torch.nn.Module, loaded_weights: set[str] | None, quantized: bool = False
    ) -> None:
        """A parameter with two names counts as loaded under either."""
        from vllm_plugin_lowbit.quantization.indexer import finish_indexer_keys

        if loaded_weights is not None:
            loaded_weights |= finish_indexer_keys(model)
            named = dict(model.named_parameters(remove_duplicate=False))
            loaded = {id(named[name]) for name in loaded_weights & named.keys()}
            loaded_weights |= {name for name in named if id(named[name]) in loaded}
            _check_finite({name: named[name] for name in sorted(loaded_weights & named.keys())})
        try:
            super().track_weights_loading(model, loaded_weights, quantized)
        except ValueError as error:
            first, *others = sorted(re.findall(r"'(.+?)'", str(error))) or [str(error)]
            more = f" (with {len(others)} more)" if others else ""
            raise CheckpointError(
                f"{first} is missing from the checkpoint{more}. {CHECK_FILES}"
            ) from None


def _without_unneeded(tensors: Tensors, model: torch.nn.Module, config: ModelConfig) -> Tensors:
    unneeded = unneeded_tensors(config.hf_config)
    if any(unneeded.search(name) for name in model.state_dict(keep_vars=True)):
        return tensors
    return ((name, tensor) for name, tensor in tensors if not unneeded.search(name))


def _check_finite(parameters: dict[str, torch.nn.Parameter]) -> None:
    """Of those that vLLM loads itself. A tower's limits on its activations may be infinite."""
    for name, values in parameters.items():
        if values.dtype in FLOAT_DTYPES and values.numel() and not is_in_tower(name):
            layer, _, suffix = name.rpartition(".")
            StoredMatrix(layer, 0, 0).finite(suffix, values)


def _is_not_about_dtypes(record: logging.LogRecord) -> bool:
    """A placeholder takes any dtype, which vLLM would warn about once a tensor."""
    return not str(record.msg).startswith("Attempted to load weight %s with dtype")
