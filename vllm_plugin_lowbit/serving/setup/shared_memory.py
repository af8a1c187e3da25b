"""A server's share of the memory, where `lowbit serve` runs several.

A share follows from the whole budget, not from what is free at the moment. So a model's context is
the same whichever others are running.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from vllm.config import VllmConfig
from vllm.platforms import current_platform

from vllm_plugin_lowbit import host
from vllm_plugin_lowbit.checkpoint.size import VOCABULARY_ENTRY_BYTES
from vllm_plugin_lowbit.serving.config import lowbit_config
from vllm_plugin_lowbit.serving.cpu.cache_budget import LARGEST_SHARE, given_cache_bytes
from vllm_plugin_lowbit.serving.ownership import is_our_platform

FORK_BYTES = 300_000_000  # Measured: what a forked server holds of its own.


def room_on_device() -> int:
    """A GPU's is all of its memory, of which each server takes `--gpu-memory-utilization`."""
    return host.free_memory() if is_our_platform() else current_platform.get_device_total_memory()


@dataclass
class SharedMemory:
    budget: int
    has_company: bool
    wait_for_room: Callable[[int], None]

    of_this_server: ClassVar["SharedMemory | None"] = None

    def claim_gpu(self, config: VllmConfig) -> None:
        share = config.cache_config.gpu_memory_utilization or 1
        self.wait_for_room(min(self.budget, int(share * room_on_device())))

    def claim(self, config: VllmConfig, loaded: int) -> None:
        """`loaded` counts the weights and the step plan's buffers."""
        share = config.cache_config.gpu_memory_utilization
        model, lowbit = config.model_config, lowbit_config(config)
        needed = loaded + FORK_BYTES + model.get_vocab_size() * VOCABULARY_ENTRY_BYTES
        if needed > self.budget and model.is_moe and lowbit.options.weight_cache:
            return self.wait_for_room(self.budget)  # It runs alone, and partly from the disk.
        cache = given_cache_bytes(config)
        if needed + (cache or 0) > self.budget:
            raise ValueError(
                f"The model needs {host.size_text(needed + (cache or 0))} of memory, but all "
                f"models together may take {host.size_text(self.budget)}. Raise --memory-gb, or "
                "use a smaller model."
            )
        if cache is None and share is not None:
            cache = max(0, int(share * self.budget) - needed)
            config.cache_config.kv_cache_memory_bytes = max(1, cache)
        elif cache is None and model.attn_type != "encoder_only":
            lowbit.room_for_cache = (self.budget - needed) // (2 if self.has_company else 1)
            cache = int(lowbit.room_for_cache * LARGEST_SHARE)
        self.wait_for_room(needed + (cache or 0))
