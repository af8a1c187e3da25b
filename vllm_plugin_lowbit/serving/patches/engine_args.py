"""Finds and checks the model before vLLM makes an engine's config, and completes that afterwards.

No hook sees the arguments, or the whole config, on every platform. This can go when a quantization
method gets both.
"""

import functools
from typing import Any

from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.usage.usage_lib import UsageContext

from vllm_plugin_lowbit.installation import NAME
from vllm_plugin_lowbit.serving.config import LowbitConfig
from vllm_plugin_lowbit.serving.early_checks import check_files, check_model
from vllm_plugin_lowbit.serving.loading.files import use_strict_loader
from vllm_plugin_lowbit.serving.loading.memory_check import check_room
from vllm_plugin_lowbit.serving.loading.single_file import redirect_single_file
from vllm_plugin_lowbit.serving.ownership import will_be_ours
from vllm_plugin_lowbit.serving.patches import short_refusals
from vllm_plugin_lowbit.serving.patches.model_config import wrap_create_model_config
from vllm_plugin_lowbit.serving.patches.stored_head import wrap_maybe_untie


def wrap_create_engine_config() -> None:
    wrap_create_model_config()
    wrap_maybe_untie()
    short_refusals.pass_on_causes()
    create = EngineArgs.create_engine_config

    @functools.wraps(create)
    def create_engine_config(self: EngineArgs, *args: Any, **kwargs: Any) -> VllmConfig:
        if will_be_ours(self.quantization):
            if UsageContext.OPENAI_API_SERVER in (*args, *kwargs.values()):
                short_refusals.print_refusals_briefly()
            redirect_single_file(self)
            check_files(self)
        config = create(self, *args, **kwargs)
        short_refusals.expect_cause(isinstance(config.quant_config, LowbitConfig))
        if isinstance(config.quant_config, LowbitConfig):
            _complete(config, config.quant_config)
        return config

    EngineArgs.create_engine_config = create_engine_config  # type: ignore[method-assign]


def _complete(config: VllmConfig, lowbit: LowbitConfig) -> None:
    # Imported late, so that a vLLM that does not use the plugin never loads its kernels.
    from vllm_plugin_lowbit.kernels import backends

    backends.backend_for(config.device_config.device_type)
    if isinstance(config.additional_config, dict):
        lowbit.options = lowbit.options.updated(config.additional_config.get(NAME, {}))
    use_strict_loader(config.load_config)
    check_model(config)
    if config.load_config.load_format != "dummy":
        check_room(config, lowbit)
