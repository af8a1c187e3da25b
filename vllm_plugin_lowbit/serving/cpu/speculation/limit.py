"""Whether a model may speculate, and the most drafts that a request may have in a step."""

import copy
from collections.abc import Sequence

from vllm.config import SpeculativeConfig, VllmConfig

from vllm_plugin_lowbit.serving.config import LowbitConfig
from vllm_plugin_lowbit.serving.cpu.speculation import LIMIT_KEY, MOST_DRAFTS
from vllm_plugin_lowbit.serving.ownership import has_our_scheduler, is_our_platform

# These move values, or add them in one order, whatever the size of the step.
EXACT_CALLS = {"vllm.all_gather.default", "vllm.all_reduce.default"}


def most_drafts(config: VllmConfig) -> int:
    lowbit = config.quant_config
    if not (isinstance(lowbit, LowbitConfig) and is_our_platform()):
        return 0
    if lowbit.options.speculation == "off":
        return 0
    extra = config.additional_config if isinstance(config.additional_config, dict) else {}
    return min(extra.get(LIMIT_KEY, MOST_DRAFTS), MOST_DRAFTS)


def with_draft_limit(config: VllmConfig) -> VllmConfig:
    """vLLM's CPU runner refuses such a config, yet grammar masks and metrics are sized by it."""
    if limit := most_drafts(config):
        config = copy.copy(config)
        config.speculative_config = SpeculativeConfig(method="ngram", num_speculative_tokens=limit)
    return config


def obstacle_to_speculation(config: VllmConfig, host_calls: Sequence[str] | None) -> str | None:
    """Above all, a token's bits must not depend on its step.

    `host_calls` are what the step plan leaves to PyTorch, or None if there is no plan.
    """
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
    }
    return next((obstacle for obstacle, present in obstacles.items() if present), None)
