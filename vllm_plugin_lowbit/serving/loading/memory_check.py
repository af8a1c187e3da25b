"""Refuses a model that cannot fit, before it is loaded or even downloaded."""

import math
from functools import partial
from pathlib import Path
from typing import Any

from vllm.config import VllmConfig

from vllm_plugin_lowbit import host
from vllm_plugin_lowbit.checkpoint.files import is_gguf
from vllm_plugin_lowbit.checkpoint.model_config import unneeded_tensors
from vllm_plugin_lowbit.formats.rounding import SCHEMES, is_in_tower
from vllm_plugin_lowbit.serving.config import LowbitConfig
from vllm_plugin_lowbit.serving.loading.files import WEIGHTS_FILES
from vllm_plugin_lowbit.serving.loading.stored_files import StoredSize, stored_sizes
from vllm_plugin_lowbit.serving.loading.tied_head import HEAD

PLAN_ELEMENT_BYTES = 4


def check_room(config: VllmConfig, lowbit: LowbitConfig) -> None:
    """The estimate errs on the low side, so that no model that fits is refused."""
    if config.device_config.device_type != "cpu":
        return  # A GPU's allocator fails cleanly, where the system would kill this process.
    parallel = config.parallel_config
    ranks = parallel.world_size * (
        parallel.data_parallel_size if parallel.enable_expert_parallel else 1
    )
    needed = _weight_bytes(config, lowbit) * parallel.local_world_size // ranks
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
    if model.enforce_eager or model.use_mla or config.parallel_config.data_parallel_size > 1:
        return 0
    inner = getattr(model.hf_text_config, "intermediate_size", 0)
    inner = inner if isinstance(inner, int) and not model.is_moe else 0
    width = model.get_hidden_size() + inner // config.parallel_config.tensor_parallel_size
    tokens = min(scheduler.max_num_batched_tokens, scheduler.max_num_seqs * model.max_model_len)
    return tokens * width * PLAN_ELEMENT_BYTES


def _weight_bytes(config: VllmConfig, lowbit: LowbitConfig) -> int:
    model: Any = config.model_config
    extra: Any = config.load_config.model_loader_extra_config
    if name := extra.get(WEIGHTS_FILES, {}).get(model.model):
        from vllm_plugin_lowbit.checkpoint.gguf.model import GgufModel

        file = Path(name)
        return GgufModel(file).held_bytes if is_gguf(file) else file.stat().st_size
    rounding = partial(lowbit.format.rounding_of, asked=lowbit.options.weights)
    unneeded = unneeded_tensors(model.hf_config)
    return sum(
        _tensor_bytes(name, size, rounding(name.removesuffix(".weight")), model.dtype.itemsize)
        for name, size in stored_sizes(model).items()
        # A head may be tied, and a tower may be switched off.
        if not (unneeded.search(name) or HEAD.search(name) or is_in_tower(name))
    )


def _tensor_bytes(name: str, size: StoredSize, rounding: str, float_size: int) -> int:
    count = math.prod(size.shape)
    is_linear = len(size.shape) > 1 and "embed" not in name
    if rounding != "keep" and is_linear:
        return count * (SCHEMES[rounding][0] or 8) // 8
    return count * float_size if size.is_fp32 else size.bytes
