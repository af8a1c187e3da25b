"""Which patches each of an engine's processes gets. It imports no others, to start sooner."""

from argparse import Namespace

from vllm.config import VllmConfig

from vllm_plugin_lowbit.serving.loader import patch_if_ours
from vllm_plugin_lowbit.serving.ownership import has_our_scheduler, is_our_platform, is_ours
from vllm_plugin_lowbit.serving.patches import brief_log, other_front_ends, worker_summary
from vllm_plugin_lowbit.serving.patches.dummy_models import after_each_dummy_model
from vllm_plugin_lowbit.serving.patches.log_lines import OWN_SCHEDULER
from vllm_plugin_lowbit.serving.patches.loopback import keep_one_host_on_loopback
from vllm_plugin_lowbit.serving.patching import install
from vllm_plugin_lowbit.serving.requests.embedding_prompt import DEFAULT_PROMPT, default_prompt_of


def patch_any_process(config: VllmConfig) -> None:
    if config.model_config is not None:
        keep_one_host_on_loopback(config)
    if has_our_scheduler(config):
        OWN_SCHEDULER.drop()
    if is_ours(config.model_config):
        install("weight_calls")
        worker_summary.add_summary_call()
        if config.load_config.load_format == "dummy":
            after_each_dummy_model(patch_if_ours)
        if config.lora_config is not None:
            install("adapter_admission", "adapter_errors", "lora_manager")


def patch_front_end(config: VllmConfig) -> None:
    """For the process that takes requests, whether by `LLM` or by HTTP."""
    from vllm_plugin_lowbit.serving.patches import child_processes, temporary_files
    from vllm_plugin_lowbit.serving.requests.media import guard_media

    install("request_check", "grammar_dead_end", "template_deadline", "speculation_metrics")
    install("long_texts", "image_check")
    guard_media()
    model = config.model_config
    if model is not None and model.runner_type == "pooling":
        vars(model)[DEFAULT_PROMPT] = default_prompt_of(model)
        install("default_prompt")
    temporary_files.own_temporary_files()
    child_processes.tie_children_to_this_process()


def patch_command(flags: Namespace) -> None:
    """For `vllm serve`, as soon as its flags are parsed."""
    from vllm_plugin_lowbit.serving.server.access import close_by_default

    brief_log.choose_log(flags)
    close_by_default(flags)
    other_front_ends.keep_vllm_from_choosing_rust()
    if is_our_platform():
        install("engine_fork", "model_inspection", "tokenizer_copies")


def patch_server(config: VllmConfig) -> None:
    from vllm_plugin_lowbit.serving.patches import child_processes
    from vllm_plugin_lowbit.serving.requests.images import limit_pillow

    limit_pillow()
    install("http_middleware", "server_exit", "tool_requests", "truncation")
    install("plain_completions", "kimi_turns", "first_error")
    parallel = config.parallel_config
    if parallel._api_process_count > 1 and parallel._api_process_rank >= 0:  # One of several.
        child_processes.end_with_parent()
