"""Refuses a model that cannot fit, before it is loaded or even downloaded."""

from pathlib import Path
from typing import Any

from vllm.config import VllmConfig
from vllm.platforms import current_platform

from vllm_plugin_lowbit import host
from vllm_plugin_lowbit.checkpoint.size import held_bytes
from vllm_plugin_lowbit.formats import Format
from vllm_plugin_lowbit.options import Options
from vllm_plugin_lowbit.serving.loading.files import WEIGHTS_FILES
from vllm_plugin_lowbit.serving.loading.stored_files import lone_file, stored_sizes

PLAN_ELEMENT_BYTES = 4


def check_room(config: VllmConfig, format_: Format, options: Options) -> None:
    """The estimate errs on the low side, so that no model that fits is refused."""
    if current_platform.is_cuda() and options.experts != "cpu":
        return  # A GPU's allocator fails cleanly, where the system would kill this process.
    parallel = config.parallel_config
    ranks = parallel.world_size * (
        parallel.data_parallel_size if parallel.enable_expert_parallel else 1
    )
    needed = _weight_bytes(config, format_, options) * parallel.local_world_size // ranks
    if current_platform.is_cuda():  # At least what the GPUs cannot hold stays on the host.
        needed -= current_platform.get_device_total_memory() * parallel.local_world_size
    plan = _plan_bytes(config) * parallel.local_world_size
    free = host.free_memory() + host.free_swap()
    if needed > free:
        raise ValueError(
            f"The model's weights need at least {host.size_text(needed)} of memory, but "
            f"{host.size_text(free)} is free. Use a smaller model or fewer bits; `lowbit inspect` "
            "gives the size of any checkpoint."
        )
    if needed + plan > free:
        raise ValueError(
            f"The model's weights need at least {host.size_text(needed)} of memory and the step "
            f"plan's buffers {host.size_text(plan)}, but {host.size_text(free)} is free. Lower "
            "--max-num-batched-tokens, or use a smaller model or fewer bits."
        )


def _plan_bytes(config: VllmConfig) -> int:
    """For each token of a step, a rank holds the hidden state and its share of the MLP's."""
    model, scheduler = config.model_config, config.scheduler_config
    if model.enforce_eager or config.parallel_config.data_parallel_size > 1:
        return 0
    inner = getattr(model.hf_text_config, "intermediate_size", 0)
    inner = inner if isinstance(inner, int) and not model.is_moe else 0
    width = model.get_hidden_size() + inner // config.parallel_config.tensor_parallel_size
    tokens = min(scheduler.max_num_batched_tokens, scheduler.max_num_seqs * model.max_model_len)
    return tokens * width * PLAN_ELEMENT_BYTES


def _weight_bytes(config: VllmConfig, format_: Format, options: Options) -> int:
    model: Any = config.model_config
    extra: Any = config.load_config.model_loader_extra_config
    if files := extra.get(WEIGHTS_FILES, {}).get(model.model):
        return lone_file(*map(Path, files)).held_bytes
    sizes = stored_sizes(model)
    return held_bytes(sizes, model.hf_config, format_, options.weights, model.dtype, options.head)
