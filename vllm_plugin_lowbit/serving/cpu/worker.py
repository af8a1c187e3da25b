"""vLLM's CPU worker, without its need for NUMA binding, preloaded libraries or most of the RAM."""

import functools
import gc
import os
from typing import Any

import torch
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.models.utils import _model_to_pp_missing_layer_names
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment

from vllm_plugin_lowbit import host, topology
from vllm_plugin_lowbit.formats.rounding import is_in_tower
from vllm_plugin_lowbit.kernels.cpu.library import native
from vllm_plugin_lowbit.serving.config import lowbit_config
from vllm_plugin_lowbit.serving.cpu.cache_budget import cache_budget, given_cache_bytes, plan_bytes
from vllm_plugin_lowbit.serving.cpu.nodes import Heartbeat
from vllm_plugin_lowbit.serving.cpu.process import prepare_process
from vllm_plugin_lowbit.serving.cpu.prompt_cache.transfer import BlockTransfer, weights_digest
from vllm_plugin_lowbit.serving.cpu.runner import LowbitRunner
from vllm_plugin_lowbit.serving.layers.weight_calls import refuse
from vllm_plugin_lowbit.serving.loader import WEIGHT_CACHE
from vllm_plugin_lowbit.serving.loading.weight_file import WeightFile


class LowbitWorker(CPUWorker):
    model_runner: LowbitRunner  # type: ignore[assignment]
    transfer: BlockTransfer | None = None
    _heartbeat: Heartbeat | None = None
    reload_weights = staticmethod(functools.partial(refuse, "reload_weights"))
    save_sharded_state = staticmethod(functools.partial(refuse, "save_sharded_state"))
    save_tensorized_model = staticmethod(functools.partial(refuse, "save_tensorized_model"))

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        Worker.__init__(self, *args, **kwargs)
        self.parallel_config.disable_custom_all_reduce = True

    def init_device(self) -> None:
        self.device = torch.device("cpu")
        prepare_process(self.vllm_config)
        self._take_cores()
        init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        if self.parallel_config.nnodes > 1 and self.parallel_config.data_parallel_size == 1:
            self._heartbeat = Heartbeat(self.parallel_config)
        set_random_seed(self.model_config.seed)
        self.model_runner = LowbitRunner(self.vllm_config, self.device)

    def _take_cores(self) -> None:
        """A rank that keeps to its own NUMA nodes has its weights there too."""
        parallel, ranks = self.parallel_config, self._ranks_on_this_host()
        threads = max(1, host.usable_cores() // ranks)
        if ranks > 1:
            replica = parallel.data_parallel_rank_local or 0
            rank = (replica * parallel.local_world_size + self.local_rank) % ranks
            os.sched_setaffinity(0, topology.cpus_of_rank(rank, ranks, os.sched_getaffinity(0)))
        native.set_thread_count(threads)

    def compile_or_warm_up_model(self) -> Any:
        self.model_runner.make_plan()
        self.model_runner.allow_drafts()
        self.model_runner._dummy_run(1)  # So that a model that cannot run at all says so now.
        gc.collect()
        host.release_freed_memory()  # Recording the plan took far more than the plan keeps.
        return super().compile_or_warm_up_model()

    def execute_model(self, *args: Any, **kwargs: Any) -> Any:
        self._check_mapped_weights()
        output = super().execute_model(*args, **kwargs)
        self._check_mapped_weights()
        return output

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        output = super().sample_tokens(*args, **kwargs)
        self._check_mapped_weights()
        return output

    def _check_mapped_weights(self) -> None:
        if file := self._weight_file():
            file.check_unchanged()

    def _weight_file(self) -> WeightFile | None:
        cache = vars(self.model_runner.model).get(WEIGHT_CACHE)
        return cache.file if cache else None

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        if lowbit_config(self.vllm_config).options.prompt_cache:
            self._weights_digest = weights_digest(self.get_model())

    def open_prompt_cache(self) -> str:
        self.transfer = BlockTransfer(self.model_runner, self._weights_digest, self.rank)
        return self.transfer.identity

    @torch.inference_mode()
    def move_blocks(self, method: str, *args: Any) -> Any:
        return getattr(self.transfer, method)(*args)

    def has_draft_layers(self) -> bool:
        return self.model_runner.layers is not None

    @torch.inference_mode()
    def guess_with_layers(self, *question: Any) -> tuple[int, float] | None:
        layers = self.model_runner.layers
        return layers.guess(*question) if layers else None

    def shutdown(self) -> None:
        """Frees the weights now. Left to the collector, their cycles would take it several runs."""
        if self._heartbeat:
            self._heartbeat.take_leave()
        if self.transfer:
            self.transfer.flush()
            self.transfer = None
        # vLLM keeps these by the model's `id`, which the next model may get.
        _model_to_pp_missing_layer_names.clear()
        model = getattr(getattr(self, "model_runner", None), "model", torch.nn.Module())
        methods = [getattr(layer, "quant_method", None) for layer in model.modules()]
        vars(model).pop(WEIGHT_CACHE, None)
        super().shutdown()
        for method in methods:
            if type(method).__module__.startswith("vllm_plugin_lowbit."):
                vars(method).clear()
        host.release_freed_memory()

    def determine_available_memory(self) -> int:
        plan = self.plan_bytes()
        free = max(0, host.free_memory() // self._ranks_on_this_host() - plan)
        asked = self._requested_cache_bytes(free, plan)
        if asked is None:
            layers = self.get_kv_cache_layer_configs().values()
            per_sequence = sum(layer.max_memory_usage_bytes(self.vllm_config) for layer in layers)
            room = free
            if (shared := lowbit_config(self.vllm_config).room_for_cache) is not None:
                room = shared // self._ranks_on_this_host()
            elif file := self._weight_file():  # Its pages count as free, but should stay in memory.
                room -= min(sum(map(len, file.runs)), free // 2)
            return min(free, cache_budget(room, per_sequence, self.scheduler_config.max_num_seqs))
        if asked > free:
            raise ValueError(
                f"The KV cache was given {host.size_text(asked)}, but {host.size_text(free)} of "
                f"memory is free after {host.size_text(plan)} for the steps' buffers. Lower "
                "--kv-cache-memory-bytes or VLLM_CPU_KVCACHE_SPACE, or leave it out."
            )
        return asked

    def plan_bytes(self) -> int:
        widths = [
            getattr(layer, "input_size_per_partition", layer.input_size)
            + sum(vars(layer)["output_partition_sizes"])
            for name, layer in self.get_model().named_modules()
            if isinstance(layer, LinearBase) and not is_in_tower(name)
        ]
        return plan_bytes(self.vllm_config, max(widths, default=0))

    def _requested_cache_bytes(self, free: int, plan: int) -> int | None:
        if (given := given_cache_bytes(self.vllm_config)) is not None:
            return given
        if (share := self.cache_config.gpu_memory_utilization) is None:
            return None
        used = host.anonymous_bytes() + plan
        return int(share * (free + used)) - used

    def _ranks_on_this_host(self) -> int:
        parallel = self.parallel_config
        return parallel.local_world_size * max(1, parallel.data_parallel_size_local)
