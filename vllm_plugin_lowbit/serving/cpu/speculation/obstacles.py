"""Why a model may not speculate. Above all, a token's bits must not depend on its step."""

from collections.abc import Sequence

from vllm.config import VllmConfig

from vllm_plugin_lowbit.serving.ownership import has_our_scheduler

# These move values, or add them in one order, whatever the size of the step.
EXACT_CALLS = {"vllm.all_gather.default", "vllm.all_reduce.default"}


def obstacle_to_speculation(config: VllmConfig, host_calls: Sequence[str] | None) -> str | None:
    """`host_calls` are what the step plan leaves to PyTorch, or None if there is no plan."""
    model, parallel = config.model_config, config.parallel_config
    is_launched = parallel.distributed_executor_backend == "external_launcher"
    inexact = ", ".join(sorted(set(host_calls or ()) - EXACT_CALLS))
    obstacles = {
        "the model generates no text": model.runner_type != "generate",
        "the model has no step plan": host_calls is None,
        f"the step plan leaves {inexact} to PyTorch": inexact,
        "the model is split into a pipeline": parallel.pipeline_parallel_size > 1,
        "each rank has a scheduler of its own": is_launched and parallel.world_size > 1,
        "--scheduler-cls is set": not has_our_scheduler(config),
        "answers are watermarked": config.watermark_config is not None,
        "--return-sampling-mask is set": model.return_sampling_mask,
        "--kv-sharing-fast-prefill is set": config.cache_config.kv_sharing_fast_prefill,
    }
    return next((obstacle for obstacle, present in obstacles.items() if present), None)
