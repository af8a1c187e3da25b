"""How much memory the KV cache gets when the user has not said."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import VllmConfig

GIB = 1 << 30
MODEST_SHARE = 0.25
LARGEST_SHARE = 0.5
# Free memory drifts between starts. Rounding it keeps a length that fitted once fitting again.
GRANULE = 64 << 20


def cache_budget(free: int, per_sequence: int, sequences: int) -> int:
    """A modest share of `free` bytes, or up to half if one full-length sequence needs it.

    Never more than `sequences` of full length can fill.
    """
    # vLLM sets a block aside, and hybrid models round their groups up.
    one_sequence = per_sequence + max(per_sequence // 8, GRANULE)
    modest = min(int(free * MODEST_SHARE), per_sequence * sequences)
    most = int(free * LARGEST_SHARE)
    return min(max(modest, one_sequence), most // GRANULE * GRANULE or most)


def given_cache_bytes(config: "VllmConfig") -> int | None:
    if config.cache_config.kv_cache_memory_bytes is not None:
        return config.cache_config.kv_cache_memory_bytes
    gibibytes = os.environ.get("VLLM_CPU_KVCACHE_SPACE")
    return int(float(gibibytes) * GIB) if gibibytes else None


def plan_bytes(config: "VllmConfig", widest_layer: int) -> int:
    """At least what the step plan's buffers will take, which is known only once the cache exists.

    `widest_layer` counts a linear layer's inputs and outputs. For each token of a step the plan
    keeps those and the hidden states in fp32, with gaps between them.
    """
    model, scheduler = config.model_config, config.scheduler_config
    if model.enforce_eager or config.parallel_config.data_parallel_size > 1:
        return 0
    tokens = min(scheduler.max_num_batched_tokens, scheduler.max_num_seqs * model.max_model_len)
    return tokens * (2 * widest_layer + 4 * model.get_hidden_size()) * 4
