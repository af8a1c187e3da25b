"""Refuses what cannot run, before weights are fetched or an engine's process starts."""

from pathlib import Path
from typing import Any

from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform

from vllm_plugin_lowbit.checkpoint.text_files import (
    GENERATION,
    MODEL_FILES,
    TOKENIZER_FILES,
    check_text_files,
)
from vllm_plugin_lowbit.serving.loading.files import WEIGHTS_FILES
from vllm_plugin_lowbit.serving.loading.stored_files import find_folder, has_usual_files
from vllm_plugin_lowbit.serving.ownership import is_our_platform


def check_files(arguments: EngineArgs) -> None:
    """Call it once a lone file has been redirected."""
    hub = {"token": arguments.hf_token, "cache_dir": arguments.download_dir}
    model = find_folder(arguments.model, revision=arguments.revision, **hub)
    config, tokenizer = (
        find_folder(other, revision=revision, **hub) if other else model
        for other, revision in (
            (arguments.hf_config_path, arguments.revision),
            (
                not arguments.skip_tokenizer_init and arguments.tokenizer,
                arguments.tokenizer_revision,
            ),
        )
    )
    if config:
        if arguments.config_format in ("auto", "hf") and "params.json" not in config.names:
            config.check_has_config()
        check_text_files(config.path, MODEL_FILES)
    if tokenizer and not arguments.skip_tokenizer_init:
        check_text_files(tokenizer.path, TOKENIZER_FILES)
    if arguments.generation_config not in ("auto", "vllm"):
        check_text_files(Path(arguments.generation_config), (GENERATION,))
    is_lone = arguments.model in arguments.model_loader_extra_config.get(WEIGHTS_FILES, {})
    if model and not is_lone and has_usual_files(model, arguments.load_format):
        (model.weight_names if model.request else model.weight_files)()


def check_model(config: VllmConfig) -> None:
    model: Any = config.model_config
    if model.hf_config.model_type == "gpt_oss" and not model.using_transformers_backend():
        from vllm_plugin_lowbit.serving.models.gpt_oss import check_fixed_settings

        check_fixed_settings(model.hf_config)
    if is_our_platform():
        _check_attention(config)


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
