"""A patch to vLLM, since no hook sees the whole engine config on every platform."""

import functools
from pathlib import Path
from typing import Any

from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs

from vllm_plugin_lowbit.formats.files import check_weight_file
from vllm_plugin_lowbit.quantization.config import LowbitConfig
from vllm_plugin_lowbit.quantization.loader import use_strict_loader
from vllm_plugin_lowbit.quantization.options import parse_options
from vllm_plugin_lowbit.quantization.room import check_room
from vllm_plugin_lowbit.quantization.single_file import redirect_single_file
from vllm_plugin_lowbit.serving.patches.model_config import wrap_create_model_config


def wrap_create_engine_config() -> None:
    wrap_create_model_config()
    create = EngineArgs.create_engine_config

    @functools.wraps(create)
    def create_engine_config(self: EngineArgs, *args: Any, **kwargs: Any) -> VllmConfig:
        is_ours = LowbitConfig.override_quantization_method({}, self.quantization)
        if is_ours:
            redirect_single_file(self)
        try:
            config = create(self, *args, **kwargs)
            if isinstance(config.quant_config, LowbitConfig):
                _complete(config, config.quant_config)
        except Exception:
            # vLLM peeks into the weights this early, and its error would not name the file.
            if is_ours:
                for file in Path(self.model).glob("*.safetensors"):
                    check_weight_file(file)
            raise
        return config

    EngineArgs.create_engine_config = create_engine_config  # type: ignore[method-assign]


def _complete(config: VllmConfig, lowbit: LowbitConfig) -> None:
    # Imported late, so that a vLLM that does not use the plugin never loads its kernels.
    from vllm_plugin_lowbit.kernels import backends

    backends.backend_for(config.device_config.device_type)
    lowbit.options = parse_options(config.additional_config, lowbit.options)
    use_strict_loader(config.load_config)
    if config.load_config.load_format != "dummy":
        check_room(config, lowbit)
