"""Completes `--hf-overrides` that change the RoPE parameters.

vLLM puts the given object in place of the model's, so `rope_theta` falls back to a default. It also
ignores `rope_theta` on its own, and both on the outer config of a model with a tower.
"""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from transformers import PreTrainedConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.transformers_utils.config import get_config

Rope = dict[str, Any]
SPELLINGS = ("rope_scaling", "rope_parameters")
BASE = "rope_theta"
# These belong to the trained model, whatever scaling is put on top.
MODELS_OWN = (
    "rope_theta",
    "partial_rotary_factor",
    "mrope_section",
    "mrope_interleaved",
    "llama_4_scaling_beta",
)
NEED_ORIGINAL_LENGTH = ("yarn", "llama3", "longrope")
GLOBAL_LAYERS = "full_attention"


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


def _completed(given: dict[str, Any], config: PreTrainedConfig) -> dict[str, Any]:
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
            rope = _changed_rope(rope, change, context)
    if rope is not own:
        inner["rope_parameters"] = rope
    return overrides


def _keeping_the_models_own(override: Callable, config: PreTrainedConfig) -> PreTrainedConfig:
    def ropes(config: PreTrainedConfig) -> list[Any]:
        return [vars(each).get("rope_parameters") for each in (config.get_text_config(), config)]

    before = copy.deepcopy(ropes(config))
    context = getattr(config.get_text_config(), "max_position_embeddings", None)
    config = override(config)
    changes = [new for old, new in zip(before, ropes(config), strict=True) if new != old]
    if before[0] and changes:
        config.get_text_config().rope_parameters = _changed_rope(before[0], changes[0], context)
    return config


def _changed_rope(own: Rope, given: Mapping[str, Any] | None, context: int | None) -> Rope:
    """Whole `rope_parameters`. None takes any scaling away. `context` is the model's own."""
    given = {"rope_type": "default"} if given is None else given
    if not _is_by_layer(own):
        return dict(given) if _is_by_layer(given) else _changed(own, given, context)
    # As in transformers, a scaling for no kind of layer is not for those with a sliding window.
    changes = given if _is_by_layer(given) else {GLOBAL_LAYERS: given}
    return own | {
        kind: change and _changed(own.get(kind) or {}, change, context)
        for kind, change in changes.items()
    }


def _changed(own: Rope, given: Mapping[str, Any], context: int | None) -> Rope:
    given = {key: value for key, value in given.items() if value is not None}
    own_type = own.get("rope_type", "default")
    rope_type = given.get("rope_type", given.get("type", own_type))
    kept = own if rope_type == own_type else {key: own[key] for key in MODELS_OWN if key in own}
    rope = kept | given | {"rope_type": rope_type}
    if "type" in own:  # The old spelling, which vLLM wants to agree.
        rope["type"] = rope_type
    if rope_type in NEED_ORIGINAL_LENGTH and context:
        rope.setdefault("original_max_position_embeddings", context)
    return rope


def _is_by_layer(rope: Mapping[str, Any]) -> bool:
    return any(isinstance(value, Mapping) for value in rope.values())
