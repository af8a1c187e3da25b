"""Pointing vLLM, which wants a folder, at a lone GGUF or torchao file."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig
from vllm.config import PoolerConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.logger import init_logger

from vllm_plugin_lowbit.checkpoint.opening import find_lone_file
from vllm_plugin_lowbit.checkpoint.text_files import GENERATION
from vllm_plugin_lowbit.serving.loading.file_cache import cached_folder
from vllm_plugin_lowbit.serving.loading.files import WEIGHTS_FILES
from vllm_plugin_lowbit.serving.loading.mmproj import mmproj_for
from vllm_plugin_lowbit.serving.loading.stored_files import lone_file

logger = init_logger("vllm.lowbit")


def redirect_single_file(arguments: EngineArgs) -> None:
    """Changes nothing unless the model is such a file."""
    file = find_lone_file(
        arguments.model, arguments.revision, arguments.hf_token, arguments.download_dir
    )
    mmproj = mmproj_for(file, arguments)
    if file is None:
        return
    paths = [file, mmproj] if mmproj else [file]
    if file != Path(arguments.model).expanduser():
        arguments.revision = None  # It would be asked of --tokenizer and --hf-config-path too.
    arguments.served_model_name = arguments.served_model_name or arguments.model
    checkpoint, named = lone_file(*paths), arguments.hf_config_path
    if checkpoint.pools and arguments.runner == "auto":
        arguments.runner = "pooling"
    overrides = checkpoint.overrides()
    arguments.model = checkpoint.config_folder(named, arguments.runner == "pooling", cached_folder)
    if warning := checkpoint.warning():
        logger.warning("lowbit: %s", warning)
    if not arguments.tokenizer and not arguments.skip_tokenizer_init:
        arguments.tokenizer = checkpoint.tokenizer_folder(named, cached_folder)
    if checkpoint.pooling:
        pooler: Any = arguments.pooler_config or PoolerConfig()
        pooler.seq_pooling_type = pooler.seq_pooling_type or checkpoint.pooling
        arguments.pooler_config = pooler
    is_bare = named and Path(named).is_dir() and not Path(named, GENERATION).exists()
    if is_bare and arguments.model != named and arguments.generation_config == "auto":
        arguments.generation_config = arguments.model  # For the file's end tokens.
    given = arguments.hf_overrides
    arguments.hf_overrides = (
        partial(_override, given, overrides) if callable(given) else {**overrides, **given}
    )
    if arguments.load_format != "dummy":
        # By model, since a draft model is loaded with the same config.
        files = {WEIGHTS_FILES: {arguments.model: [str(path.absolute()) for path in paths]}}
        arguments.model_loader_extra_config = {**arguments.model_loader_extra_config, **files}


def _override(users: Callable, overrides: dict, config: PreTrainedConfig) -> PreTrainedConfig:
    config.update(overrides)
    return users(config)
