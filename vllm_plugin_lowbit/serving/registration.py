"""Tells vLLM about the plugin. Nothing here changes a run that does not use it."""

import functools

from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs, EngineArgs
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.model_loader import register_model_loader

from vllm_plugin_lowbit.installation import NAME
from vllm_plugin_lowbit.serving import expert_placement, process_patches
from vllm_plugin_lowbit.serving.config import LowbitConfig
from vllm_plugin_lowbit.serving.draft_config import draft_config
from vllm_plugin_lowbit.serving.early_checks import check_files, check_model
from vllm_plugin_lowbit.serving.loader import StrictLoader
from vllm_plugin_lowbit.serving.loading.files import use_strict_loader
from vllm_plugin_lowbit.serving.loading.memory_check import check_room
from vllm_plugin_lowbit.serving.loading.single_file import redirect_single_file
from vllm_plugin_lowbit.serving.ownership import our_options, will_be_ours
from vllm_plugin_lowbit.serving.patches import brief_log, short_refusals
from vllm_plugin_lowbit.serving.patches.engine_args import around_engine_config, in_each_process
from vllm_plugin_lowbit.serving.patches.server_flags import after_server_flags
from vllm_plugin_lowbit.serving.patches.temporary_files import mark_temporary_files
from vllm_plugin_lowbit.serving.patching import install


@functools.cache
def register_with_vllm() -> None:
    brief_log.shorten_log()
    register_quantization_config(NAME)(LowbitConfig)
    register_model_loader(NAME)(StrictLoader)
    around_engine_config(_find_the_model, _complete_the_config)
    after_server_flags(process_patches.patch_command)
    in_each_process(process_patches.patch_any_process)
    install("model_config", "stored_head", "offline_hub_names", "other_front_ends")
    install("speculative_config", "server_arguments")
    short_refusals.pass_on_causes()
    mark_temporary_files()


def _find_the_model(arguments: EngineArgs, is_server: bool) -> None:
    if will_be_ours(arguments.quantization):
        if is_server:
            short_refusals.print_refusals_briefly()
        redirect_single_file(arguments)
        check_files(arguments)
        expert_placement.run_eagerly_for_host_experts(arguments)


def _complete_the_config(arguments: EngineArgs, config: VllmConfig) -> None:
    if not isinstance(lowbit := config.quant_config, LowbitConfig):
        return short_refusals.expect_cause(False)
    # Imported late, so that a vLLM that does not use the plugin never loads its kernels.
    from vllm_plugin_lowbit.kernels import backends

    backends.backend_for(config.device_config.device_type)
    model = config.model_config
    if model is not None and model.runner_type == "pooling":
        lowbit.options = lowbit.options.for_pooling(model.get_hidden_size())
    lowbit.options = lowbit.options.updated(our_options(config.additional_config))
    use_strict_loader(config.load_config)
    check_model(config)
    expert_placement.check_offloading(config, lowbit.options)
    if config.load_config.load_format != "dummy":
        check_room(config, lowbit.format, lowbit.options)
    lowbit.draft = draft_config(arguments, config.model_config, lowbit.options)
    process_patches.patch_any_process(config)  # Again, since a draft's config has come between.
    short_refusals.expect_cause(True)
    process_patches.patch_front_end(config)
    if isinstance(arguments, AsyncEngineArgs):
        lowbit.is_served = True
        process_patches.patch_server(config)
