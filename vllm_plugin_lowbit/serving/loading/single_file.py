"""Pointing vLLM, which wants a folder, at a lone GGUF or torchao file."""

import inspect
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm.config import PoolerConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.logger import init_logger

from vllm_plugin_lowbit.checkpoint.files import is_gguf
from vllm_plugin_lowbit.checkpoint.locating import find_lone_file
from vllm_plugin_lowbit.checkpoint.text_files import GENERATION
from vllm_plugin_lowbit.checkpoint.torchao import QUANTIZATION_CONFIG, TorchaoFile
from vllm_plugin_lowbit.formats import CheckpointError
from vllm_plugin_lowbit.installation import version_of
from vllm_plugin_lowbit.serving.loading.file_cache import cached_folder
from vllm_plugin_lowbit.serving.loading.files import WEIGHTS_FILES
from vllm_plugin_lowbit.serving.patches.suppressed_tokens import SUPPRESSED

if TYPE_CHECKING:
    from vllm_plugin_lowbit.checkpoint.gguf.model import GgufModel

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model")

logger = init_logger("vllm.lowbit")


def redirect_single_file(arguments: EngineArgs) -> None:
    """Changes nothing unless the model is such a file."""
    file = find_lone_file(
        arguments.model, arguments.revision, arguments.hf_token, arguments.download_dir
    )
    if file is None:
        return
    if file != Path(arguments.model).expanduser():
        arguments.revision = None  # It would be asked of --tokenizer and --hf-config-path too.
    arguments.served_model_name = arguments.served_model_name or arguments.model
    overrides = (_redirect_gguf if is_gguf(file) else _redirect_torchao)(arguments, file)
    given = arguments.hf_overrides
    arguments.hf_overrides = (
        partial(_override, given, overrides) if callable(given) else {**overrides, **given}
    )
    if arguments.load_format != "dummy":
        # By model, since a draft model is loaded with the same config.
        files = {WEIGHTS_FILES: {arguments.model: str(file.absolute())}}
        arguments.model_loader_extra_config = {**arguments.model_loader_extra_config, **files}


def _redirect_gguf(arguments: EngineArgs, file: Path) -> dict[str, Any]:
    from vllm_plugin_lowbit.checkpoint.gguf import sampling, tokenizer, vocabulary
    from vllm_plugin_lowbit.checkpoint.gguf.model import GgufModel

    model = GgufModel(file)
    pools = arguments.runner == "pooling"
    config = model.config(pools=pools, is_replaced=bool(arguments.hf_config_path))
    if note := model.warning():
        logger.warning("lowbit: %s", note)
    if model.pooling:
        _default_pooling(arguments, model.pooling)
    token_ids = vocabulary.token_ids(model)
    suppressed = token_ids.pop("suppress_tokens", None)
    generation = token_ids | sampling.sampling_defaults(model.file)
    files = {"config.json": config | token_ids, GENERATION: generation}

    def write_configs(folder: Path) -> None:
        for name, content in files.items():
            (folder / name).write_text(json.dumps(content))

    arguments.model = cached_folder(files, write_configs)
    named = Path(arguments.hf_config_path or "")
    is_bare = arguments.hf_config_path and named.is_dir() and not (named / GENERATION).exists()
    if is_bare and arguments.generation_config == "auto":
        arguments.generation_config = arguments.model  # For the file's end tokens.
    if not arguments.tokenizer and not arguments.skip_tokenizer_init:
        arguments.tokenizer = cached_folder(
            _tokenizer_recipe(model), partial(tokenizer.save_tokenizer, model)
        )
    # What the tensors settle holds under a named config too.
    return {
        "quantization_config": {"quant_method": "gguf"},
        "tie_word_embeddings": model.is_tied,
        **model.bias_switches,
    } | ({SUPPRESSED: suppressed} if suppressed else {})


def _default_pooling(arguments: EngineArgs, kind: Any) -> None:
    given = arguments.pooler_config or PoolerConfig()
    if given.seq_pooling_type is None:
        given.seq_pooling_type = kind
    arguments.pooler_config = given


def _tokenizer_recipe(model: "GgufModel") -> object:
    """All that the tokenizer depends on, its code included."""
    sources = sorted(Path(inspect.getfile(type(model))).parent.rglob("*.py"))
    code = [source.read_bytes() for source in sources], version_of("transformers")
    prefixes = ("tokenizer.", f"{model.architecture}.")
    keys = {key: value for key, value in model.file.metadata.items() if key.startswith(prefixes)}
    return code, keys, model.vocabulary_size


def _redirect_torchao(arguments: EngineArgs, file: Path) -> dict[str, Any]:
    has_own_head = TorchaoFile(file).has_own_head
    folder = file.absolute().parent
    if not arguments.hf_config_path and not (folder / "config.json").exists():
        raise CheckpointError(
            f"{file} has no config.json beside it. Name one with --hf-config-path."
        )
    arguments.model = arguments.hf_config_path or str(folder)
    if not arguments.tokenizer and any((folder / name).exists() for name in TOKENIZER_FILES):
        arguments.tokenizer = str(folder)
    if not (arguments.tokenizer or arguments.hf_config_path or arguments.skip_tokenizer_init):
        raise CheckpointError(f"{file} has no tokenizer beside it. Name one with --tokenizer.")
    return {"quantization_config": QUANTIZATION_CONFIG} | (
        {"tie_word_embeddings": False} if has_own_head else {}
    )


def _override(users: Callable, overrides: dict[str, Any], config: Any) -> Any:
    config.update(overrides)
    return users(config)
