"""What a model's config.json says, under any of its spellings."""

import re
from collections.abc import Collection
from typing import Any

from vllm_plugin_lowbit.formats.stored import CheckpointError

# transformers' own key, then that of older compressed-tensors exports, then MLX's.
QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")
ACTIVATION_KEYS = ("hidden_act", "hidden_activation", "activation_function")


def take_quantization_settings(config: Any) -> dict[str, Any] | None:
    """Removes every copy of them from a transformers config, and returns the one that counts."""
    found = [
        vars(owner).pop(key)
        for key in QUANTIZATION_KEYS
        for owner in (config, config.get_text_config())
        if isinstance(vars(owner).get(key), dict)
    ]
    return next(filter(None, found), None)


def check_activations(config: Any, source: str, also: Collection[str] = ()) -> None:
    """Only where the family's own default shows that it takes one of transformers' names."""
    from transformers.activations import ACT2CLS

    parts = [getattr(config, name, None) for name in getattr(config, "sub_configs", ())]
    for owner in (config, *parts):
        for key in ACTIVATION_KEYS:
            usual, found = getattr(type(owner), key, None), getattr(owner, key, None)
            if usual not in ACT2CLS or not isinstance(found, str) or found in (*ACT2CLS, *also):
                continue
            raise CheckpointError(
                f"{key} in {source} is {found!r:.100}, which is no known activation. This "
                f"family's usual one is {usual!r}. Correct it there."
            )


def unneeded_tensors(config: Any) -> re.Pattern[str]:
    """Matches tables that older code stored although it computes them, and layers for drafting."""
    text = config.get_text_config()
    drafting = range(getattr(text, "num_nextn_predict_layers", None) or 0)
    patterns = [
        r"rotary_(pos_)?emb\.(inv_freq|cos_cached|sin_cached)$",
        r"^(model\.)?mtp(\.|_layers\.)",
        *(rf"(^|model\.)layers\.{text.num_hidden_layers + extra}\." for extra in drafting),
    ]
    return re.compile("|".join(patterns))
