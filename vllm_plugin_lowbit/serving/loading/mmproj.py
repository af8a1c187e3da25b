"""Chooses the file with a GGUF's tower, as the option `mmproj` says."""

from pathlib import Path
from typing import Any

from vllm.engine.arg_utils import EngineArgs
from vllm.logger import init_logger

from vllm_plugin_lowbit.checkpoint.kinds import TorchaoCheckpoint
from vllm_plugin_lowbit.checkpoint.opening import HUB_NAME
from vllm_plugin_lowbit.formats import CheckpointError
from vllm_plugin_lowbit.options import Options
from vllm_plugin_lowbit.serving.loading.files import WEIGHTS_FILES
from vllm_plugin_lowbit.serving.loading.stored_files import lone_file
from vllm_plugin_lowbit.serving.ownership import our_options

logger = init_logger("vllm.lowbit")


def mmproj_for(file: Path | None, arguments: EngineArgs) -> Path | None:
    """`file` is the model, or None for a folder."""
    option = Options().updated(our_options(arguments.additional_config)).mmproj
    is_redirected = WEIGHTS_FILES in arguments.model_loader_extra_config
    if option == "off" or is_redirected:
        return None
    is_gguf = file is not None and not isinstance(lone_file(file), TorchaoCheckpoint)
    if option == "auto":
        looks = is_gguf and _may_want_images(arguments)
        return _if_readable(file, _find(file, arguments)) if file and looks else None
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


def _find(file: Path, arguments: EngineArgs) -> Path | None:
    from vllm_plugin_lowbit.checkpoint.gguf import hub
    from vllm_plugin_lowbit.checkpoint.gguf.vision import finding, model

    gguf: Any = lone_file(file)
    if gguf.file.architecture not in model.TOWERS or gguf.pools:
        return None
    if not Path(arguments.model).exists() and (name := HUB_NAME.fullmatch(arguments.model)):
        place = name["repository"], arguments.revision, arguments.hf_token, arguments.download_dir
        if fetched := hub.download_first(lambda all_: finding.named_for(file.name, all_), *place):
            return fetched
    found, doubt = finding.find_beside(gguf)
    if doubt:
        logger.warning("lowbit: %s", doubt)
    return found
