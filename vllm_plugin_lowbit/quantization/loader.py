"""vLLM's own loader, made to stop at a damaged checkpoint and to name the file or tensor."""

import copy
import logging
import time
from collections.abc import Generator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm
from vllm.config import LoadConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.model_loader import get_model_loader_cls
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.weight_utils import enable_tqdm
from vllm.transformers_utils.config import get_safetensors_params_metadata

from vllm_plugin_lowbit.formats import CheckpointError
from vllm_plugin_lowbit.formats.files import check_weight_file, is_gguf
from vllm_plugin_lowbit.formats.rounding import TOWERS
from vllm_plugin_lowbit.formats.torchao import TorchaoFile
from vllm_plugin_lowbit.installation import NAME
from vllm_plugin_lowbit.quantization.config import LowbitConfig
from vllm_plugin_lowbit.quantization.ministral import tabulate_temperature
from vllm_plugin_lowbit.quantization.placeholder import remember_name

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
        )
        from vllm_plugin_lowbit.quantization.gpt_oss import adopt_gpt_oss
        from vllm_plugin_lowbit.quantization.source import WeightSource

        model = super().create_model(vllm_config, model_config, prefix)
        if not isinstance(lowbit := vllm_config.quant_config, LowbitConfig):
            return model  # A draft model that is not ours.
        new_source = partial(WeightSource, lowbit.format, lowbit.options)
        stored = partial(
            get_safetensors_params_metadata, model_config.model, revision=model_config.revision
        )
        with set_current_vllm_config(vllm_config):
            may_equal_head = model_config.word_embeddings_untied_by_checkpoint
            adopt_heads(model, new_source, may_equal_head or lowbit.format.packs_embeddings)
            adopt_routers(model, new_source, stored)
            if vllm_config.device_config.device_type == "cpu":
                adopt_towers(model, new_source)
                tabulate_temperature(model, model_config.max_model_len)
        if (lora := vllm_config.lora_config) and not lora.enable_tower_connector_lora:
            # vLLM would refuse an adapter on a tower that is switched off.
            skipped = [*getattr(model, "lora_skip_prefixes", ()), *(f"{name}." for name in TOWERS)]
            vars(model)["lora_skip_prefixes"] = skipped
        if type(model).__name__ == "GptOssForCausalLM":
            adopt_gpt_oss(model)
        return model

    def _prepare_weights(self, *args: Any, **kwargs: Any) -> tuple[str, list[str], bool, str]:
        prepared = super()._prepare_weights(*args, **kwargs)
        for file in prepared[1]:
            check_weight_file(Path(file))
        return prepared

    def get_all_weights(
        self, model_config: ModelConfig, model: torch.nn.Module
    ) -> Generator[tuple[str, torch.Tensor], None, None]:
        if file := self._files.get(model_config.model):
            tensors = self._tensors_of(Path(file), model_config)
        else:
            tensors = super().get_all_weights(model_config, model)
        for name, tensor in tensors:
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
        loading_log = logging.getLogger("vllm.model_executor.models.utils")
        loading_log.addFilter(_is_not_about_dtypes)
        try:
            super().load_weights(model, model_config)
        except (AssertionError, AttributeError, KeyError, RuntimeError, ValueError) as error:
            if self._loading is None or isinstance(error, CheckpointError):
                raise
            raise CheckpointError(
                f"{self._loading} does not fit the model that config.json describes "
                f"({type(error).__name__}: {error!s:.300}). Download the checkpoint again, or "
                "use one in which this layer is not quantized."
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
        super().track_weights_loading(model, loaded_weights, quantized)


def _is_not_about_dtypes(record: logging.LogRecord) -> bool:
    """A placeholder takes any dtype, which vLLM would warn about once a tensor."""
    return not str(record.msg).startswith("Attempted to load weight %s with dtype")
