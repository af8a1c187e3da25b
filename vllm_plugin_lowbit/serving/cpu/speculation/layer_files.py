"""Reads an engine's draft layers, and says why they are left out."""

from functools import partial
from typing import Any

from vllm.config import VllmConfig

from vllm_plugin_lowbit.checkpoint.draft_layers import DraftLayers, DraftTensors
from vllm_plugin_lowbit.serving.config import lowbit_config
from vllm_plugin_lowbit.serving.loading import model_files
from vllm_plugin_lowbit.serving.loading.file_loader import lone_files
from vllm_plugin_lowbit.serving.log_lines import logger
from vllm_plugin_lowbit.text import printable


def read_layers(layers: DraftLayers, config: VllmConfig) -> DraftTensors:
    files = lone_files(config)
    open_gguf: Any = partial(model_files.lone_file, files[0]) if files else None
    return layers.read(config.model_config.hf_config, open_gguf)


def leave_out(layers: object, cause: object, config: VllmConfig) -> None:
    """Unless the user has asked for them."""
    reason = str(cause).partition(" The available parameters")[0]
    if isinstance(cause, LookupError | AttributeError | AssertionError | TypeError):
        reason = f"It does not fit the model ({type(cause).__name__}: {reason})."
    if lowbit_config(config).needs_drafts:
        raise ValueError(f"lowbit cannot draft with {layers}. {reason:.500}")
    logger.warning("lowbit: %s", printable(f"speculation goes without {layers}. {reason:.500}"))
