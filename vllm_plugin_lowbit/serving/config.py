"""The quantization config that vLLM knows as `lowbit`."""

from functools import partial
from typing import Any

import torch
from transformers import PreTrainedConfig
from vllm.config import VllmConfig
from vllm.model_executor.layers.quantization.base_config import (
    QuantizationConfig,
    QuantizeMethodBase,
)
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.models.utils import WeightsMapper

from vllm_plugin_lowbit.checkpoint.draft_layers import DraftLayers
from vllm_plugin_lowbit.formats import Format, Unquantized, format_from_config
from vllm_plugin_lowbit.installation import NAME
from vllm_plugin_lowbit.options import Options
from vllm_plugin_lowbit.serving.loading.cache_scales import (
    naming_unused_scales,
    scales_its_cache,
    with_one_scale_a_layer,
)
from vllm_plugin_lowbit.serving.loading.model_files import find_folder
from vllm_plugin_lowbit.serving.log_lines import logger
from vllm_plugin_lowbit.serving.ownership import is_our_platform, will_be_ours


class LowbitConfig(QuantizationConfig):
    """Holds the checkpoint's format and the user's options, and gives each layer its method."""

    def __init__(self, format_: Format | None = None, options: Options | None = None) -> None:
        super().__init__()
        self.format = format_ or Unquantized()
        self.options = options or Options()
        self.draft: VllmConfig | None = None  # That of the model which the option names.
        self.draft_layers: DraftLayers | None = None
        self.needs_drafts = False  # Whether the user has asked for either of those.
        self.usual_tokens: list[int] = []  # Those that are common whatever their ids.
        self.only_guesses = False  # Then its weights change no answer, and all floats are rounded.
        self.is_served = False  # Whether anyone may be watching an answer as it grows.
        self.room_for_cache: int | None = None  # Among several servers, it stands for what is free.
        self.preparation: object = None  # See `setup/engine_config.py`.
        self.uses_cache_scales = False
        self._model_config: Any = None  # transformers', once vLLM has read it.

    @property
    def kv_cache_scheme(self) -> dict[str, Any] | None:
        """With one, vLLM's attention turns on an FP8 cache. On a CPU that takes a flag."""
        return {} if self.format.asks_for_fp8_cache and not is_our_platform() else None

    def get_name(self) -> Any:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 75

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []  # Naming one would make vLLM refuse the checkpoints that lack it.

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "LowbitConfig":
        """Even where it quantizes only the KV cache, weights are rounded only on request."""
        return cls(format_from_config(config), Options(weights="keep"))

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, *args: Any, **kwargs: Any
    ) -> Any:
        return NAME if will_be_ours(user_quant) else None

    def get_checkpoint_weight_mapper(self) -> WeightsMapper:  # type: ignore[override]
        """Applied at each level of a model. vLLM's own drops `.g_idx`, and act-order with it."""
        standardized = partial(self.format.standardized, model_config=self._model_config)
        scales = with_one_scale_a_layer if self.uses_cache_scales else naming_unused_scales
        return WeightsMapper(weights_transforms=[standardized, scales])

    def maybe_update_config(
        self,
        model_name: str,
        hf_config: PreTrainedConfig | None = None,
        revision: str | None = None,
    ) -> None:
        self._model_config = hf_config
        if isinstance(self.format, Unquantized) and (folder := find_folder(model_name, revision)):
            self.format = folder.separate_format()
        if note := self.format.note:
            logger.warning_once("%s", note, scope="global")

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        # Imported late, so that a vLLM that does not use the plugin never loads its kernels.
        from vllm_plugin_lowbit.serving.loading.matrix_loader import LoadSettings
        from vllm_plugin_lowbit.serving.methods import method_for

        settings = LoadSettings(self.format, self.options, rounds_all=self.only_guesses)
        method = method_for(layer, prefix, settings, self.packed_modules_mapping)
        if method is None and self.format.has_fp8_cache_scales and scales_its_cache(layer):
            self.uses_cache_scales = True
            return BaseKVCacheMethod(self)
        return method


def lowbit_config(config: VllmConfig) -> LowbitConfig:
    assert isinstance(config.quant_config, LowbitConfig)
    return config.quant_config
