"""A GGUF file's sampling defaults, under the names of a generation config."""

from collections.abc import Callable
from typing import Any

from vllm_plugin_lowbit.checkpoint.gguf.container import Container

PREFIX = "general.sampling."
WINDOW = f"{PREFIX}penalty_last_n"
# transformers' name for each key, and the test of a value that it and vLLM accept.
SETTINGS: dict[str, tuple[str, Callable[[float], bool]]] = {
    "temp": ("temperature", lambda value: 0 <= value <= 2),
    "top_k": ("top_k", lambda value: isinstance(value, int) and value >= 0),
    "top_p": ("top_p", lambda value: 0 < value <= 1),
    "min_p": ("min_p", lambda value: 0 <= value <= 1),
    "penalty_repeat": ("repetition_penalty", lambda value: 0 < value <= 100),
}


def _usable(file: Container) -> dict[str, int | float]:
    stated = {key: file.metadata.get(PREFIX + key) for key in SETTINGS}
    # For llama.cpp, a negative one is the same as zero.
    for key in ("temp", "top_k"):
        if isinstance(value := stated[key], int | float) and value < 0:
            stated[key] = 0
    if file.metadata.get(WINDOW) == 0:
        stated["penalty_repeat"] = 1.0
    return {
        key: value
        for key, value in stated.items()
        if isinstance(value, int | float) and SETTINGS[key][1](value)
    }


def keys_read(file: Container) -> set[str]:
    usable = _usable(file)
    is_penalized = usable.get("penalty_repeat", 1) != 1  # vLLM's penalty has no window.
    return {PREFIX + key for key in usable} | (set() if is_penalized else {WINDOW})


def sampling_defaults(file: Container) -> dict[str, Any]:
    # Seven digits turn the fp32 0.60000002 into the 0.6 that was meant.
    defaults: dict[str, Any] = {
        SETTINGS[key][0]: value if key == "top_k" else float(f"{value:.7g}")
        for key, value in _usable(file).items()
    }
    if defaults.keys() - {"repetition_penalty"}:
        defaults["do_sample"] = defaults.get("temperature") != 0
    return defaults
