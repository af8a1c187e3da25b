"""Changing how a model scales its positions, without losing what the change does not mention."""

from collections.abc import Mapping
from typing import Any

Rope = dict[str, Any]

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


def changed_rope(own: Rope, given: Mapping[str, Any] | None, context: int | None) -> Rope:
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
