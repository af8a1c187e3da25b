"""Which of a model's files the engine reads, and the sizes of what they hold."""

import contextlib
import fnmatch
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

from vllm import envs
from vllm.config import ModelConfig
from vllm.transformers_utils.config import get_safetensors_params_metadata
from vllm.transformers_utils.utils import maybe_model_redirect

from vllm_plugin_lowbit.checkpoint.folder import ModelFolder, is_local
from vllm_plugin_lowbit.checkpoint.kinds import LoneFile
from vllm_plugin_lowbit.checkpoint.opening import open_lone_file
from vllm_plugin_lowbit.checkpoint.size import Sizes, StoredSize, sizes_in
from vllm_plugin_lowbit.checkpoint.weight_files import joined
from vllm_plugin_lowbit.formats import CheckpointError

# The values of --load-format that name no other layout of files.
USUAL_FORMATS = ("auto", "hf")
SAFETENSORS_FORMATS = ("safetensors", "fastsafetensors", "instanttensor")

Opened = TypeVar("Opened")
_opened: ContextVar[dict[Hashable, Any]] = ContextVar("opened")


@contextlib.contextmanager
def opening_once() -> Iterator[None]:
    """Its callers share what they open. Nothing outlasts it, since the files may change."""
    token = _opened.set({})
    try:
        yield
    finally:
        _opened.reset(token)


def _once(key: Hashable, open_: Callable[[], Opened]) -> Opened:
    opened = _opened.get({})
    if key not in opened:
        opened[key] = open_()
    return opened[key]


def lone_file(file: Path, mmproj: Path | None = None) -> LoneFile:
    model: Any = _once((file.absolute(),), lambda: open_lone_file(file))
    if mmproj is None:
        return model
    from vllm_plugin_lowbit.checkpoint.gguf.vision.model import GgufWithTower

    return _once((file.absolute(), mmproj.absolute()), lambda: GgufWithTower(model, mmproj))


def find_folder(model: str, revision: str | None, **hub_options: Any) -> ModelFolder | None:
    """None for what only vLLM can fetch, or whose absence it explains."""
    model = maybe_model_redirect(model)
    if is_local(model):
        return None if Path(model).is_file() else ModelFolder.find(model)
    if not envs.VLLM_USE_MODELSCOPE:
        with contextlib.suppress(Exception):
            key = model, revision or "main"  # As vLLM spells the default later on.
            return _once(key, lambda: ModelFolder.find(model, revision=revision, **hub_options))
    return None


def has_usual_files(folder: ModelFolder, load_format: str) -> bool:
    """Otherwise vLLM chooses them: it reads Mistral's own layout, and some models' subfolders."""
    names = folder.names | {f"*/{file.name}" for file in folder.path.glob("*/*.safetensors")}
    found = fnmatch.filter(names, "*.safetensors")
    is_mistrals = "params.json" in names and fnmatch.filter(found, "consolidated*")
    is_nested = found and all("/" in name for name in found)
    if is_nested or (is_mistrals and load_format == "auto"):
        return False
    return load_format in USUAL_FORMATS or (load_format in SAFETENSORS_FORMATS and bool(found))


def read_headers(folder: ModelFolder) -> dict[Path, Sizes]:
    """Of the usual files, which it fetches and checks."""
    return _once(folder.path, lambda: {file: sizes_in(file) for file in folder.weight_files()})


def stored_sizes(model: ModelConfig) -> Sizes:
    """Empty where they cannot be known, or the weights are a lone file."""
    if not Path(model.model).is_dir():
        headers = get_safetensors_params_metadata(model.model, revision=model.revision)
        return {
            name: StoredSize(tuple(header["shape"]), end - start, header["dtype"] == "F32")
            for name, header in headers.items()
            if name != "__metadata__"
            for start, end in [header["data_offsets"]]
        }
    folder = ModelFolder.find(model.model)
    try:
        if has_usual_files(folder, "auto"):
            return joined(read_headers(folder))
        mistrals = folder.path.glob("consolidated*.safetensors")
        return joined({file: sizes_in(file) for file in mistrals})
    except CheckpointError:  # The loader says why, if it needs these files.
        return {}
