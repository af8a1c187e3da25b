"""Completes `--hf-overrides` that change the RoPE parameters.

vLLM puts the given object in place of the model's, so `rope_theta` falls back to a default. It also
ignores `rope_theta` on its own, and both on the outer config of a model with a tower. No hook sees
the overrides together with the config. This can go when vLLM merges them.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from vllm.engine.arg_utils import EngineArgs
from vllm.transformers_utils.config import get_config

from vllm_plugin_lowbit.checkpoint.rope_overrides import changed_rope

SPELLINGS = ("rope_scaling", "rope_parameters")
BASE = "rope_theta"


def complete_rope_overrides(arguments: EngineArgs) -> None:
    given = arguments.hf_overrides
    if callable(given):
        arguments.hf_overrides = partial(_keeping_the_models_own, given)
    elif given and _mentions_rope(given):
        config = get_config(
            arguments.hf_config_path or arguments.model,
            arguments.trust_remote_code,
            arguments.revision,
            arguments.code_revision,
            arguments.config_format,
            token=arguments.hf_token,
        )
        arguments.hf_overrides = _completed(given, config)


def _mentions_rope(overrides: dict[str, Any]) -> bool:
    inner = (value for value in overrides.values() if isinstance(value, dict))
    return not overrides.keys().isdisjoint((*SPELLINGS, BASE)) or any(map(_mentions_rope, inner))


def _completed(given: dict[str, Any], config: Any) -> dict[str, Any]:
    text = config.get_text_config()
    rope = own = getattr(text, "rope_parameters", None) or {}
    place = next((name for name, value in vars(config).items() if value is text), None)
    if not own or (place is None and text is not config):
        return given
    overrides = copy.deepcopy(given)
    inner = overrides.setdefault(place, {}) if place else overrides
    context = getattr(text, "max_position_embeddings", None)
    for level in (overrides, inner):
        changes = [level.pop(key) for key in SPELLINGS if key in level]
        changes += [{BASE: level[BASE]}] if BASE in level else []
        for change in changes:
            if not isinstance(change, dict | None):
                raise ValueError(f"--hf-overrides gives {change!r} for RoPE. Give a JSON object.")
            rope = changed_rope(rope, change, context)
    if rope is not own:
        inner["rope_parameters"] = rope
    return overrides


def _keeping_the_models_own(override: Callable[[Any], Any], config: Any) -> Any:
    def ropes(config: Any) -> list[Any]:
        return [vars(each).get("rope_parameters") for each in (config.get_text_config(), config)]

    before = copy.deepcopy(ropes(config))
    context = getattr(config.get_text_config(), "max_position_embeddings", None)
    config = override(config)
    changes = [new for old, new in zip(before, ropes(config), strict=True) if new != old]
    if before[0] and changes:
        config.get_text_config().rope_parameters = changed_rope(before[0], changes[0], context)
    return config
