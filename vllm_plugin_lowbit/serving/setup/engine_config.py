"""What lowbit does before and after vLLM makes an engine's config from its arguments."""

import copy
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vllm.config import ModelConfig, VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs, EngineArgs
from vllm.usage.usage_lib import UsageContext

from vllm_plugin_lowbit.checkpoint.model_config import check_activations, take_quantization_settings
from vllm_plugin_lowbit.formats.mlx import Mlx
from vllm_plugin_lowbit.installation import NAME
from vllm_plugin_lowbit.serving.config import LowbitConfig, lowbit_config
from vllm_plugin_lowbit.serving.loading.file_loader import use_strict_loader
from vllm_plugin_lowbit.serving.loading.model_files import opening_once
from vllm_plugin_lowbit.serving.log_lines import OWN_SCHEDULER
from vllm_plugin_lowbit.serving.models import llama4, mistral, traits
from vllm_plugin_lowbit.serving.models.implied_settings import add_implied_settings
from vllm_plugin_lowbit.serving.ownership import (
    has_our_scheduler,
    is_our_platform,
    notes_on,
    options_in,
    will_be_ours,
)
from vllm_plugin_lowbit.serving.seams import Process, When, install
from vllm_plugin_lowbit.serving.server import flags, loopback, start_failures, temporary_files
from vllm_plugin_lowbit.serving.setup.draft_config import choose_drafts, take_speculative_flags
from vllm_plugin_lowbit.serving.setup.early_checks import check_files, check_model, check_room
from vllm_plugin_lowbit.serving.setup.lone_file import redirect_lone_file
from vllm_plugin_lowbit.serving.setup.rope_overrides import complete_rope_overrides


@opening_once()
def create_engine_config(
    stock: Callable,
    self: EngineArgs,
    usage_context: UsageContext | None = None,
    *args: Any,
    **kwargs: Any,
) -> VllmConfig:
    given = copy.copy(self)
    if will_be_ours(self.quantization):
        if usage_context == UsageContext.OPENAI_API_SERVER:
            start_failures.print_refusals_briefly()
        redirect_lone_file(self)
        check_files(self)
        options = options_in(self.additional_config)
        if is_our_platform():
            take_speculative_flags(self)
        elif options.experts == "cpu":
            self.enforce_eager = True  # A CUDA graph would replay without the host's part.
    config = stock(self, usage_context, *args, **kwargs)
    if isinstance(config.quant_config, LowbitConfig):
        _complete(given, config, config.quant_config)
        _prepare_processes(config, is_server=isinstance(self, AsyncEngineArgs))
    else:
        loopback.use_variables({})  # It gets vLLM's ways, even after an engine of ours.
        os.environ.pop(start_failures.CAUSE_FILE, None)
    return config


def _complete(arguments: EngineArgs, config: VllmConfig, lowbit: LowbitConfig) -> None:
    # Imported late, so that a vLLM that does not use the plugin never loads its kernels.
    from vllm_plugin_lowbit.kernels import backends

    backends.backend_for(config.device_config.device_type)
    model = config.model_config
    if model.runner_type == "pooling":
        lowbit.options = lowbit.options.for_pooling(model.get_hidden_size())
    lowbit.options = options_in(config.additional_config, lowbit.options)
    use_strict_loader(config.load_config)
    check_model(config, lowbit.options)
    is_dummy = config.load_config.load_format == "dummy"
    free = 0 if is_dummy else check_room(config, lowbit.format, lowbit.options)
    choose_drafts(arguments, config, free)


def create_model_config(stock: Callable, self: EngineArgs) -> ModelConfig:
    """A config parser is vLLM's hook, but it runs before `--hf-overrides`, which has a say too."""
    if not will_be_ours(self.quantization):
        return stock(self)
    from vllm_plugin_lowbit.serving.models import roberta

    install(Process.FRONT_END, When.of(cpu=is_our_platform()))
    complete_rope_overrides(self)
    model: ModelConfig = stock(self)
    source = f"{model.hf_config_path or model.model}/config.json"
    check_activations(model.hf_config, source, traits.GATED_ACTIVATIONS)
    add_implied_settings(model.hf_text_config)
    mistral.spell_temperature_for_vllm(model.hf_text_config)
    llama4.keep_temperature_setting(model)
    roberta.keep_within_positions(model)
    has_usual_key = model.model_arch_config.quantization_config is not None
    if not has_usual_key and (settings := take_quantization_settings(model.hf_config)):
        model.hf_config.quantization_config = settings
        model.quantization = NAME
    flags.complete_for_model(self, model)
    return model


@dataclass(frozen=True)
class Preparation:
    """It travels in the config, and acts wherever it is made or unpickled.

    So it also reaches a GPU's engine and workers, which are vLLM's own classes.
    """

    present: When
    loopback_variables: dict[str, str]
    has_our_scheduler: bool

    def __post_init__(self) -> None:
        loopback.use_variables(self.loopback_variables)
        if self.has_our_scheduler:
            OWN_SCHEDULER.drop()
        install(Process.ENGINE, self.present)

    def __reduce__(self) -> tuple:
        return Preparation, (self.present, self.loopback_variables, self.has_our_scheduler)


def _prepare_processes(config: VllmConfig, is_server: bool) -> None:
    from vllm_plugin_lowbit.serving.requests import images
    from vllm_plugin_lowbit.serving.server import child_processes

    model, parallel, lowbit = config.model_config, config.parallel_config, lowbit_config(config)
    present = When.of(
        cpu=is_our_platform(),
        adapters=config.lora_config is not None,
        dummy_weights=config.load_config.load_format == "dummy",
        images=model.is_multimodal_model,
        mlx=isinstance(lowbit.format, Mlx),
        pooling=model.runner_type == "pooling",
    )
    install(Process.FRONT_END, present)
    variables = loopback.variables_for(config)
    lowbit.preparation = Preparation(present, variables, has_our_scheduler(config))
    start_failures.expect_cause()
    temporary_files.own_temporary_files()
    if parallel.node_rank_within_dp > 0:
        child_processes.end_as_a_further_node()
    if When.POOLING in present:
        from vllm_plugin_lowbit.serving.requests.embedding_prompt import default_prompt_of
        from vllm_plugin_lowbit.serving.requests.pooling_limits import allow_full_width

        notes_on(model).default_prompt = default_prompt_of(model)
        notes_on(model).truncates_texts = lowbit.options.long_texts == "truncate"
        allow_full_width(model)
    if is_server:
        lowbit.is_served = True
        install(Process.SERVER, present)
        images.limit_pillow()
        if parallel._api_process_count > 1 and parallel._api_process_rank >= 0:  # One of several.
            child_processes.end_with_parent()
