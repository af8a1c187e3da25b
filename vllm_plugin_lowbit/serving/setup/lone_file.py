"""Pointing vLLM, which wants a folder, at a lone GGUF or torchao file, and at a GGUF's tower."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig
from vllm.config import PoolerConfig
from vllm.engine.arg_utils import EngineArgs

from vllm_plugin_lowbit.checkpoint.kinds import TorchaoCheckpoint
from vllm_plugin_lowbit.checkpoint.opening import HUB_NAME, find_lone_file
from vllm_plugin_lowbit.checkpoint.text_files import GENERATION
from vllm_plugin_lowbit.formats import CheckpointError
from vllm_plugin_lowbit.serving.loading.file_loader import WEIGHTS_FILES
from vllm_plugin_lowbit.serving.loading.model_files import lone_file
from vllm_plugin_lowbit.serving.log_lines import logger
from vllm_plugin_lowbit.serving.ownership import options_in
from vllm_plugin_lowbit.serving.setup.config_cache import cached_folder


def redirect_lone_file(arguments: EngineArgs) -> None:
    """Changes nothing unless the model is such a file."""
    file = find_lone_file(
        arguments.model, arguments.revision, arguments.hf_token, arguments.download_dir
    )
    mmproj = _mmproj_for(file, arguments)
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


def get_model_path(stock: Callable, model: str, *args: Any, **kwargs: Any) -> Any:
    """Offline, `EngineArgs` looks its model up as soon as it is made, and would fail on a tag."""
    return model if HUB_NAME.fullmatch(str(model)) else stock(model, *args, **kwargs)


def _mmproj_for(file: Path | None, arguments: EngineArgs) -> Path | None:
    """`file` is the model, or None for a folder."""
    option = options_in(arguments.additional_config).mmproj
    is_redirected = WEIGHTS_FILES in arguments.model_loader_extra_config
    if option == "off" or is_redirected:
        return None
    is_gguf = file is not None and not isinstance(lone_file(file), TorchaoCheckpoint)
    if option == "auto":
        looks = is_gguf and _may_want_images(arguments)
        return _if_readable(file, _find_mmproj(file, arguments)) if file and looks else None
    if not is_gguf:
        raise ValueError(f"lowbit's option 'mmproj' is for a GGUF, which {arguments.model} is not.")
    if not (path := Path(option).expanduser()).is_file():
        raise CheckpointError(f"{path}, which lowbit's option 'mmproj' names, is not a file.")
    return path


def _may_want_images(arguments: EngineArgs) -> bool:
    """A tower changes the names in a config and in an adapter, and needs the file's tokenizer."""
    own_files = arguments.hf_config_path or arguments.tokenizer or arguments.skip_tokenizer_init
    only_text = arguments.language_model_only or arguments.runner == "pooling"
    return not (own_files or only_text or arguments.enable_lora)


def _if_readable(file: Path, mmproj: Path | None) -> Path | None:
    """A file that nobody asked for must not keep the model from writing text."""
    try:
        return mmproj if mmproj and lone_file(file, mmproj) else None
    except CheckpointError as error:
        logger.warning("lowbit: %s The model is served without images.", error)
        return None


def _find_mmproj(file: Path, arguments: EngineArgs) -> Path | None:
    from vllm_plugin_lowbit.checkpoint.gguf import companions, hub
    from vllm_plugin_lowbit.checkpoint.gguf.vision import finding, model

    gguf: Any = lone_file(file)
    if gguf.file.architecture not in model.TOWERS or gguf.pools:
        return None
    if not Path(arguments.model).exists() and (name := HUB_NAME.fullmatch(arguments.model)):
        place = name["repository"], arguments.revision, arguments.hf_token, arguments.download_dir
        choose = partial(companions.named_for, file.name, finding.is_mmproj)
        if fetched := hub.download_first(choose, *place):
            return fetched
    found, doubt = finding.find_beside(gguf)
    if doubt:
        logger.warning("lowbit: %s", doubt)
    return found
