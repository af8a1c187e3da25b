"""Finds the draft layers that come with the served model, and decides whether to load them."""

from functools import partial
from pathlib import Path
from typing import Any

from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs

from vllm_plugin_lowbit import host
from vllm_plugin_lowbit.checkpoint import draft_layers
from vllm_plugin_lowbit.checkpoint.draft_layers import DraftLayers
from vllm_plugin_lowbit.checkpoint.kinds import TorchaoCheckpoint
from vllm_plugin_lowbit.checkpoint.opening import HUB_NAME, find_lone_file
from vllm_plugin_lowbit.serving.cpu.speculation.layer_files import leave_out, read_layers
from vllm_plugin_lowbit.serving.loading import model_files
from vllm_plugin_lowbit.serving.loading.file_loader import lone_files

# Of the memory that the model leaves free. The KV cache and the server need the rest.
LARGEST_SHARE = 0.5


def named_layers(name: str, given: EngineArgs) -> DraftLayers | None:
    """None for a whole model."""
    token, cache = given.hf_token, given.download_dir
    if file := find_lone_file(name, None, token, cache):
        return draft_layers.layers_in_file(file)
    return draft_layers.assistant_in(
        model_files.find_folder(name, None, token=token, cache_dir=cache)
    )


def layers_with_model(config: VllmConfig, given: EngineArgs) -> DraftLayers | None:
    """`given` has the model as the user named it."""
    try:
        return _find(config, given)
    except (OSError, ValueError) as error:
        leave_out("the model's draft layers", error, config)
        return None


def _find(config: VllmConfig, given: EngineArgs) -> DraftLayers | None:
    model, load = config.model_config, config.load_config
    if not (files := lone_files(config)):
        folder = model_files.find_folder(model.model, model.revision, cache_dir=load.download_dir)
        if folder is None or not model_files.has_usual_files(folder, "auto"):
            return None
        return draft_layers.layers_with_folder(
            folder, model.hf_config, model_files.read_headers(folder)
        )
    gguf: Any = model_files.lone_file(files[0])
    if isinstance(gguf, TorchaoCheckpoint):
        return None
    layers, name = draft_layers.layers_with_gguf(gguf), HUB_NAME.fullmatch(given.model)
    if layers or not name or Path(given.model).exists():
        return layers
    from vllm_plugin_lowbit.checkpoint.gguf import companions, hub
    from vllm_plugin_lowbit.checkpoint.gguf.draft_layers import drafting_files

    choose = partial(companions.named_for, files[0].name, drafting_files(gguf))
    place = name["repository"], given.revision, given.hf_token, given.download_dir
    fetched = hub.download_first(choose, *place)
    return draft_layers.layers_in_file(fetched) if fetched else None


def if_they_fit(layers: DraftLayers, config: VllmConfig, free: int) -> DraftLayers | None:
    """`free` is the memory that the model leaves."""
    try:
        needed = read_layers(layers, config).held_bytes(config.model_config.hf_config)
    except Exception as error:  # transformers checks each config in its own way.
        leave_out(layers, error, config)
        return None
    if needed > LARGEST_SHARE * free:
        sizes = f"{host.size_text(needed)}, and the model leaves only {host.size_text(free)} free"
        leave_out(layers, f"It would take {sizes}.", config)
        return None
    return layers
