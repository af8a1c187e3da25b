"""Routed experts that stay in the host's memory and run on its cores, beside a GPU."""

import dataclasses
import os
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import FusedMoEConfig
from vllm.utils.torch_utils import OMP_NUM_THREADS_SET_BY_VLLM

from vllm_plugin_lowbit import host
from vllm_plugin_lowbit.kernels.cpu.library import native
from vllm_plugin_lowbit.serving.layers.experts import LowbitMoEMethod
from vllm_plugin_lowbit.serving.loading.matrix_loader import LoadSettings


class HostMoEMethod(LowbitMoEMethod):
    """The host waits for the GPU in every layer, so no CUDA graph can hold this."""

    def __init__(self, settings: LoadSettings, moe: FusedMoEConfig) -> None:
        super().__init__(dataclasses.replace(settings, on_host=True), moe)
        parallel = settings.engine.parallel_config
        ranks = parallel.local_world_size * max(1, parallel.data_parallel_size_local)
        # vLLM sets OMP_NUM_THREADS for a GPU's workers, which mostly have nothing to compute.
        cores = host.usable_cores(as_asked=OMP_NUM_THREADS_SET_BY_VLLM not in os.environ)
        native.set_thread_count(max(1, cores // ranks))

    def mixture(
        self, layer: Any, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor
    ) -> torch.Tensor:
        return super().mixture(layer, x.cpu(), weights.cpu(), ids.cpu()).to(x.device)
