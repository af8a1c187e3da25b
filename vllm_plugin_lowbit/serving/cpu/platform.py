"""The platform: vLLM's CPU runner, scheduler and sampler on our operators."""

import os
from typing import TYPE_CHECKING, Any

from vllm.platforms.cpu import CpuPlatform

from vllm_plugin_lowbit.serving import log_lines
from vllm_plugin_lowbit.serving.server import quick_start

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.selector import AttentionSelectorConfig

AUTO_FIT = -1
SCHEDULER = "vllm_plugin_lowbit.serving.cpu.scheduling.scheduler.LowbitScheduler"

for line in (log_lines.NO_INDUCTOR, log_lines.NO_CUDA, *log_lines.NO_TRITON):
    line.drop()
for line in (*log_lines.NO_QUERY_SCALE, log_lines.PADDING_LAYERS):
    line.drop()
quick_start.before_imports()


# vLLM imports this module while it is itself half imported, so the methods import what they use.
class LowbitCpuPlatform(CpuPlatform):
    runs_only_lowbit = True
    simple_compile_backend = "eager"  # Any other would call a C++ compiler while serving.

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        quick_start.after_imports()

    @classmethod
    def import_kernels(cls) -> None:
        """Left to the worker: the other processes of a server need none."""

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True

    @classmethod
    def use_custom_op_collectives(cls) -> bool:
        return True  # As operators, the step plan can record them.

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "vllm_plugin_lowbit.serving.cpu.communicator.OrderedCommunicator"

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return "vllm_plugin_lowbit.serving.cpu.adapters.LowbitPunicaWrapper"

    @classmethod
    def opaque_attention_op(cls) -> bool:
        return False

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode

        from vllm_plugin_lowbit.serving.models.traits import check_runs_on_a_cpu

        compilation = vllm_config.compilation_config
        compilation.mode = CompilationMode.NONE
        compilation.custom_ops = ["none"]  # Their CPU forms are not in the wheel.
        if vllm_config.model_config is not None:
            ranks = vllm_config.parallel_config.tensor_parallel_size
            check_runs_on_a_cpu(vllm_config.model_config, ranks)
            _take_the_model(vllm_config)
            if vllm_config.model_config.is_hybrid:
                # Rounded between steps, a state would depend on how its prompt was chunked.
                cache = vllm_config.cache_config
                cache.mamba_cache_dtype = cache.mamba_ssm_cache_dtype = "float32"
                cache.use_replayssm = False  # It is a way of running a GPU's kernels.

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        from vllm_plugin_lowbit import host
        from vllm_plugin_lowbit.serving.cpu.scheduling.turn_states import match_prefixes_by_token

        host.undo_openmp_pinning()
        for name in host.OPENMP_BINDING:  # Or each library and process to come would pin again.
            os.environ.pop(name, None)
        parallel, model = vllm_config.parallel_config, vllm_config.model_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "vllm_plugin_lowbit.serving.cpu.worker.LowbitWorker"
        if vllm_config.scheduler_config.scheduler_cls is None:
            vllm_config.scheduler_config.scheduler_cls = SCHEDULER
        if model is not None and vllm_config.scheduler_config.scheduler_cls == SCHEDULER:
            match_prefixes_by_token(vllm_config)
        vllm_config.scheduler_config.async_scheduling = False
        # The plan's tail skips the same layers by itself, and keeps them where they are needed.
        vllm_config.cache_config.kv_sharing_fast_prefill = False
        # Nothing here is compiled on first use, and the warm-up's batch would take many seconds.
        vllm_config.kernel_config.enable_jit_warmup = False
        vllm_config.compilation_config.cudagraph_capture_sizes = []
        vllm_config.profiler_config.torch_profiler_dump_cuda_time_total = False
        if model is not None and model.original_max_model_len is None:
            model.original_max_model_len = AUTO_FIT
        if model is not None and model.is_mm_prefix_lm:  # An image's tokens all see each other.
            vllm_config.scheduler_config.disable_chunked_mm_input = True
        # Binding would shrink each worker's affinity mask to what OpenMP wants.
        os.environ["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
        os.environ["VLLM_DISABLE_SHARED_EXPERTS_STREAM"] = "1"

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: Any,
        attn_selector_config: "AttentionSelectorConfig",
        num_heads: int | None = None,
    ) -> str:
        from vllm_plugin_lowbit.serving.cpu.attention import encoder, latent, paged

        backend = paged.LowbitAttentionBackend
        if attn_selector_config.use_mla:
            is_sparse = attn_selector_config.use_sparse
            backend = latent.LowbitSparseBackend if is_sparse else latent.LowbitLatentBackend
        if attn_selector_config.attn_type == "encoder_only":
            backend = encoder.LowbitEncoderBackend
        no_gpu: Any = None
        settings = attn_selector_config._asdict()
        if reasons := backend.validate_configuration(device_capability=no_gpu, **settings):
            # Some checkpoints choose the cache's type themselves.
            plain = str(settings["dtype"]).removeprefix("torch.")
            helps = plain in paged.FLOAT_CACHES and "kv_cache_dtype" in str(reasons)
            fix = f" Try --kv-cache-dtype {plain}." if helps else ""
            raise NotImplementedError(
                f"lowbit cannot run this model's attention on a CPU: {'; '.join(reasons)}.{fix}"
            )
        return ".".join(backend.full_cls_name())


def _take_the_model(vllm_config: "VllmConfig") -> None:
    """Nothing else can run here, so lowbit also takes what did not ask for it, unchanged."""
    from vllm_plugin_lowbit.formats import Unquantized
    from vllm_plugin_lowbit.installation import NAME
    from vllm_plugin_lowbit.options import Options
    from vllm_plugin_lowbit.serving.config import LowbitConfig

    model = vllm_config.model_config
    if model.quantization == NAME:
        return
    config = LowbitConfig(options=Options(weights="keep"))
    config.maybe_update_config(model.model, revision=model.revision)
    if model.quantization is not None and isinstance(config.format, Unquantized):
        raise ValueError(
            f"--quantization {model.quantization} cannot run on this CPU. Use --quantization "
            f"{NAME}, whose option 'weights' chooses how a checkpoint is rounded on load."
        )
    model.quantization = NAME
    vllm_config.quant_config = config
