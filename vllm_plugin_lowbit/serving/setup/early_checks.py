"""Refuses what cannot run, before weights are fetched or an engine's process starts."""

import os
from importlib import metadata
from pathlib import Path
from typing import Any, cast

import torch
from vllm.config import ModelConfig, VllmConfig
from vllm.config.cache import CacheDType
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform

from vllm_plugin_lowbit import host
from vllm_plugin_lowbit.checkpoint import text_files
from vllm_plugin_lowbit.checkpoint.size import held_bytes
from vllm_plugin_lowbit.checkpoint.text_files import check_text_files
from vllm_plugin_lowbit.formats import CheckpointError, Format
from vllm_plugin_lowbit.options import Options
from vllm_plugin_lowbit.serving.cpu.cache_budget import plan_bytes
from vllm_plugin_lowbit.serving.loading.file_loader import WEIGHTS_FILES, lone_files
from vllm_plugin_lowbit.serving.loading.model_files import (
    find_folder,
    has_usual_files,
    lone_file,
    read_headers,
    stored_sizes,
)
from vllm_plugin_lowbit.serving.log_lines import logger
from vllm_plugin_lowbit.serving.ownership import has_our_scheduler, is_our_platform
from vllm_plugin_lowbit.serving.setup.shared_memory import SharedMemory


def check_files(arguments: EngineArgs) -> None:
    """Call it once a lone file has been redirected."""
    hub = {"token": arguments.hf_token, "cache_dir": arguments.download_dir}
    model = find_folder(arguments.model, arguments.revision, **hub)
    named = arguments.hf_config_path
    config = find_folder(named, arguments.revision, **hub) if named else model
    if config:
        if arguments.config_format in ("auto", "hf") and "params.json" not in config.names:
            config.check_has_config()
        check_text_files(config.path, text_files.MODEL_FILES)
    if not arguments.skip_tokenizer_init:
        named = arguments.tokenizer
        if tokenizer := find_folder(named, arguments.tokenizer_revision, **hub) if named else model:
            check_text_files(tokenizer.path, text_files.TOKENIZER_FILES)
    if arguments.generation_config not in ("auto", "vllm"):
        check_text_files(Path(arguments.generation_config), (text_files.GENERATION,))
    is_lone = arguments.model in arguments.model_loader_extra_config.get(WEIGHTS_FILES, {})
    if model and not is_lone and has_usual_files(model, arguments.load_format):
        if model.request:
            model.weight_names()  # They are fetched only once the model is known to fit.
        else:
            read_headers(model)


def check_model(config: VllmConfig, options: Options) -> None:
    from vllm_plugin_lowbit.serving.models import gpt_oss, phimoe

    model = config.model_config
    if not model.using_transformers_backend():
        gpt_oss.check_fixed_settings(model.hf_config)
        phimoe.check_router(model.hf_config)
    if config.speculative_config and config.speculative_config.draft_lm_head_quantization:
        raise ValueError(
            "draft_lm_head_quantization cannot copy a head that lowbit has packed. Leave it out."
        )
    if model.runner_type == "pooling":
        _check_projections(model)
    _check_caches(config, options)
    if is_our_platform():
        _check_attention(config)
        if model.runner_type == "generate":
            _check_no_logits_processors()
    else:
        _check_offloading(config, options)


def _check_caches(config: VllmConfig, options: Options) -> None:
    folders = {"weight_cache": options.weight_cache, "prompt_cache": options.prompt_cache}
    for option, folder in folders.items():
        if folder and not is_our_platform():
            raise ValueError(f"lowbit's option {option!r} works only on a CPU. Leave it out.")
        if folder and os.access(folder, os.F_OK) and not Path(folder).is_dir():
            raise ValueError(f"lowbit's option {option!r} is {folder}, which is not a folder.")
    if options.prompt_cache and not config.cache_config.enable_prefix_caching:
        raise ValueError(
            "lowbit's option 'prompt_cache' keeps the blocks of vLLM's prefix cache, which is off "
            "for this model or by --no-enable-prefix-caching. Leave the option out."
        )
    if options.prompt_cache and not has_our_scheduler(config):
        raise ValueError("lowbit's option 'prompt_cache' cannot be used with --scheduler-cls.")


def _check_no_logits_processors() -> None:
    """vLLM refuses those that a flag names, but would pass over these without a word."""
    for plugin in metadata.entry_points(group="vllm.logits_processors"):
        package = plugin.dist.name if plugin.dist else plugin.module
        raise NotImplementedError(
            f"{package} has installed the logits processor {plugin.name!r}, which vLLM cannot run "
            f"on a CPU. To serve without it, run: pip uninstall {package}"
        )


def _check_projections(model: ModelConfig) -> None:
    """vLLM would go on without a matrix that follows the pooling, if it cannot load it."""
    from vllm.model_executor.models.adapters import _load_st_projector
    from vllm.transformers_utils.config import try_get_dense_modules

    if listed := try_get_dense_modules(model.model, revision=model.revision):
        loaded: Any = _load_st_projector(model) or ()
        if sum(hasattr(layer, "in_features") for layer in loaded) != len(listed):
            folders = ", ".join(each["folder"] for each in listed)
            raise CheckpointError(
                f"modules.json of {model.model} lists {folders}, but not all of their weights can "
                "be loaded. Download the whole model again."
            )


def _check_attention(config: VllmConfig) -> None:
    """The platform refuses here what it would refuse as the model is built."""
    from vllm.v1.attention.selector import AttentionSelectorConfig

    model, cache = config.model_config, config.cache_config
    transfer = config.kv_transfer_config
    wanted = AttentionSelectorConfig(
        head_size=model.get_head_size(),
        dtype=cast(torch.dtype, model.dtype),
        kv_cache_dtype=cast(CacheDType, cache.cache_dtype),
        block_size=cache.block_size if cache.user_specified_block_size else None,
        use_mla=model.use_mla,
        use_kv_connector=transfer is not None and transfer.is_kv_transfer_instance,
    )
    no_choice: Any = None
    current_platform.get_attn_backend_cls(no_choice, wanted)


def _check_offloading(config: VllmConfig, options: Options) -> None:
    if options.experts == "cpu" and not config.model_config.is_moe:
        raise ValueError("lowbit's option 'experts' is 'cpu', but this model has no experts.")
    offload = config.offload_config
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        logger.warning(
            "--cpu-offload-gb and --offload-group-size do not move lowbit's matrices. To keep a "
            "model's experts in the host's memory, pass --additional-config "
            """'{"lowbit": {"experts": "cpu"}}'."""
        )


def check_room(config: VllmConfig, format_: Format, options: Options) -> int:
    """Returns the bytes left. It errs towards room, so that no model that fits is refused."""
    shared = SharedMemory.of_this_server
    if shared and not is_our_platform():
        shared.claim_gpu(config)
    if current_platform.is_cuda() and options.experts != "cpu":
        return 0  # A GPU's allocator fails cleanly, where the system would kill this process.
    parallel = config.parallel_config
    ranks = parallel.world_size * (
        parallel.data_parallel_size if parallel.enable_expert_parallel else 1
    )
    needed = _weight_bytes(config, format_, options) * parallel.local_world_size // ranks
    if current_platform.is_cuda():  # At least what the GPUs cannot hold stays on the host.
        needed -= current_platform.get_device_total_memory() * parallel.local_world_size
    plan = _plan_bytes(config) * parallel.local_world_size
    if shared and is_our_platform():
        shared.claim(config, needed + plan)
    free = host.free_memory() + host.free_swap()
    fix = "Use a smaller model or fewer bits; `lowbit inspect` gives the size of any checkpoint."
    if config.model_config.is_moe and is_our_platform() and needed + plan > free:
        from vllm_plugin_lowbit.serving.loading.weight_cache import room_in

        if options.weight_cache and room_in(Path(options.weight_cache)) >= needed:
            needed = 0  # The system keeps in memory only the experts that are in use.
        fix += " Or set lowbit's option 'weight_cache' to a folder with room for the weights, "
        fix += "which leaves idle experts on disk."
    if needed > free:
        raise ValueError(
            f"The model's weights need at least {host.size_text(needed)} of memory, but "
            f"{host.size_text(free)} is free. {fix}"
        )
    if needed + plan > free:
        raise ValueError(
            f"The model's weights need at least {host.size_text(needed)} of memory and the step "
            f"plan's buffers {host.size_text(plan)}, but {host.size_text(free)} is free. Lower "
            f"--max-num-batched-tokens. {fix}"
        )
    return free - needed - plan


def _plan_bytes(config: VllmConfig) -> int:
    """No layer is built yet, but the widest is at least as wide as the MLP's last."""
    model = config.model_config
    inner = getattr(model.hf_text_config, "intermediate_size", 0)
    if model.is_moe or not isinstance(inner, int):
        inner = 0
    share = inner // config.parallel_config.tensor_parallel_size
    return plan_bytes(config, model.get_hidden_size() + share)


def _weight_bytes(config: VllmConfig, format_: Format, options: Options) -> int:
    model = config.model_config
    if files := lone_files(config):
        return lone_file(*files).held_bytes
    sizes = stored_sizes(model)
    dtype = cast(torch.dtype, model.dtype)
    return held_bytes(sizes, model.hf_config, format_, options.weights, dtype, options.head)
