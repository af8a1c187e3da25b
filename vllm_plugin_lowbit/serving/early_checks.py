"""Refuses what cannot run, before weights are fetched or an engine's process starts."""

from importlib import metadata
from pathlib import Path
from typing import Any

from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform

from vllm_plugin_lowbit.checkpoint import text_files
from vllm_plugin_lowbit.checkpoint.text_files import check_text_files
from vllm_plugin_lowbit.formats import CheckpointError
from vllm_plugin_lowbit.serving.loading.files import WEIGHTS_FILES
from vllm_plugin_lowbit.serving.loading.stored_files import (
    find_folder,
    has_usual_files,
    read_headers,
)
from vllm_plugin_lowbit.serving.ownership import is_our_platform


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


def check_model(config: VllmConfig) -> None:
    model: Any = config.model_config
    if model.hf_config.model_type == "gpt_oss" and not model.using_transformers_backend():
        from vllm_plugin_lowbit.serving.models.gpt_oss import check_fixed_settings

        check_fixed_settings(model.hf_config)
    if config.speculative_config and config.speculative_config.draft_lm_head_quantization:
        raise ValueError(
            "draft_lm_head_quantization cannot copy a head that lowbit has packed. Leave it out."
        )
    if model.runner_type == "pooling":
        _check_projections(model)
    if is_our_platform():
        _check_attention(config)
    if is_our_platform() and model.runner_type == "generate":
        _check_no_logits_processors()


def _check_no_logits_processors() -> None:
    """vLLM refuses those that a flag names, but would pass over these without a word."""
    for plugin in metadata.entry_points(group="vllm.logits_processors"):
        package = plugin.dist.name if plugin.dist else plugin.module
        raise NotImplementedError(
            f"{package} has installed the logits processor {plugin.name!r}, which vLLM cannot run "
            f"on a CPU. To serve without it, run: pip uninstall {package}"
        )


def _check_projections(model: Any) -> None:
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

    model: Any = config.model_config
    cache: Any = config.cache_config
    transfer = config.kv_transfer_config
    wanted = AttentionSelectorConfig(
        head_size=model.get_head_size(),
        dtype=model.dtype,
        kv_cache_dtype=cache.cache_dtype,
        block_size=cache.block_size if cache.user_specified_block_size else None,
        use_mla=model.use_mla,
        use_kv_connector=transfer is not None and transfer.is_kv_transfer_instance,
    )
    no_choice: Any = None
    current_platform.get_attn_backend_cls(no_choice, wanted)
